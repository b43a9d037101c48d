# Rotary settings for each kind of layer. The old key `rope_scaling` stretches only the layers that see all.
spec_version: 1

config:
  rope_by_kind:
    full_attention: {rope_theta: $rope_theta, rope_scaling: $rope_scaling}
    sliding_attention: {rope_theta: $rope_theta}

layer:
  mixer:
    rope:
      settings: $rope_parameters[$layer_types[$layer]]

fuzz:
  assume:
    not $rope_scaling.type: transformers drops a scaling that is named by `type` and not by `rope_type`
    $layer_types[$layer] not in $rope_parameters or $rope_parameters[$layer_types[$layer]][truncate] != false:
      transformers does not look for it under a kind
