"""Multimodal models, which load as the text model that they wrap."""
