# Experts in the layers that `mlp_layer_types` marks. List this after the fragment that has the experts.
spec_version: 1

config:
  defaults: {first_k_dense_replace: 1}
  per_layer:
    mlp_layer_types: dense if $layer < $first_k_dense_replace else sparse
  derived:
    sparse: $mlp_layer_types[$layer] == sparse
