"""The configs that the fuzzer may draw, and the branches of a spec that each takes."""
