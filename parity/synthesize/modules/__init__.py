"""Matching each module of the reference's layers to a block, by the tensors that the two have."""
