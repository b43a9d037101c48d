"""Quantised safetensors: what a config says of them, and their tensors as the weights that they stand for."""
