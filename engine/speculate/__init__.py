"""Speculative decoding: proposing tokens for the next step to verify."""
