"""Drafting a spec: start from the nearest ones, and edit until the fuzzer finds no difference."""
