"""Specs: reading, finding and validating them, binding a config to one, and building the model."""
