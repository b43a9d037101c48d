"""Writing a converted checkpoint, in a way that can be resumed."""
