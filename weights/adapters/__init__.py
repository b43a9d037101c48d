"""PEFT adapters, merged into a checkpoint as it is read."""
