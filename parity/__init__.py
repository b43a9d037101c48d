"""Comparing with transformers: fuzzing a spec, locating a divergence, and synthesizing a spec."""
