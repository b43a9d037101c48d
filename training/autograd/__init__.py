"""Running traced operations under autograd."""
