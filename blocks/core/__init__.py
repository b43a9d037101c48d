"""What every block is made with: options, tensors with named axes, norms and activations."""
