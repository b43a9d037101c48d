"""Comparing with transformers: fuzzing a spec, locating a divergence, and drafting a spec."""
