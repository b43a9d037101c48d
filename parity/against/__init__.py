"""Fuzzing other engines, and tiny checkpoints for their tests."""
