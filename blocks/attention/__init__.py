"""Mixers that attend over a KV cache."""
