"""Files to tensors: finding a checkpoint, reading it, and matching its names to a model's parameters."""
