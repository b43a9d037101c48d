"""Hashed n-gram embeddings."""

__all__: list[str] = []
