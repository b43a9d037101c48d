"""Fuzzing a vision tower, its projector, and the way in which the text model takes their rows."""
