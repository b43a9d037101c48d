"""What only a vision tower has: its patches, its projector, and projections with stored bounds."""
