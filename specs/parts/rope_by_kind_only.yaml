# Rotary settings for each kind of layer, in a model that never had the old keys for them.
spec_version: 1
extends: rope_by_kind

config:
  rope_by_kind:
    full_attention: {rope_theta: 500000.0, rope_scaling: $remove}
    sliding_attention: {rope_theta: 10000.0}
  fixed: {rope_scaling: null}
