"""Choosing the format in which each weight is held, and rounding to it."""
