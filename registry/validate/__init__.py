"""Checking a spec with no config at hand."""
