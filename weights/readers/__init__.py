"""Finding a checkpoint, and reading each file format as named tensors."""
