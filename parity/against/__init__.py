"""Fuzzing other engines, and tiny checkpoints for their tests."""

LLAMA_CPP = "llama.cpp"  # the one engine that --against knows by name
