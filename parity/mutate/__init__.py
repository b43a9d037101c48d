"""Testing the fuzzer with planted faults."""
