# Over parts/gguf, for sliding layers that have a rotary base of their own and no scaling.
spec_version: 1

weights:
  gguf:
    config:
      _rope_by_kind:
        full_attention: $config._rope
        sliding_attention: {rope_type: default, rope_theta: $rope.freq_base_swa or 10000.0}
      rope_parameters: $config._rope_by_kind
    metadata:
      rope.freq_base_swa: $rope_parameters.sliding_attention.rope_theta
