"""Specs for people and editors: a diagram, and a JSON Schema."""
