"""What a spec can name. One file a block: its options, tensors, memory and forward."""
