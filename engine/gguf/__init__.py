"""GGUF files: the header, the block formats, the tokenizer, and picking one model among several files."""
