"""Feed-forward blocks: dense ones, and mixtures of experts."""
