"""The stages from a source to an engine."""
