"""From texts to vectors, as a checkpoint's sentence-transformers files describe it."""
