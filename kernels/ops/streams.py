"""Mixing several residual streams."""

__all__: list[str] = []
