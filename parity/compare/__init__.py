"""Comparing a real checkpoint with transformers on real text."""
