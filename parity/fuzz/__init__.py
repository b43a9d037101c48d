"""Comparing a spec with transformers on random tiny models."""
