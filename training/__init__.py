"""A spec as a torch module that trains."""
