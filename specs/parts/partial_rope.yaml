# Rotation of only the first `partial_rotary_factor` of each head.
spec_version: 1

layer:
  mixer: {rope: {partial: true}}

fuzz:
  assume:
    int($head_dim * $rope_parameters.partial_rotary_factor) % 2 == 0: transformers cannot rotate an odd count
