"""Choosing the keys that a query sees, and attention over those."""

__all__: list[str] = []
