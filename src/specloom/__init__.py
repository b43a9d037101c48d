"""Language-model architectures as YAML specs."""
