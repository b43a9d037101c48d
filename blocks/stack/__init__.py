"""From blocks to a model: layers, the embedding and the head, and the forward through them."""
