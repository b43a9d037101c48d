"""Attention over keys that each stand for several tokens."""

__all__: list[str] = []
