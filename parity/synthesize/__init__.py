"""Drafting a spec: start from the nearest ones, and edit until the fuzzer finds no difference."""

SEARCH_SECONDS = 75  # of processor time
