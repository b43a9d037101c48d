# A norm on each head's queries and keys.
spec_version: 1

layer:
  mixer: {qk_norm: per_head}

weights:
  safetensors:
    layer:
      mixer: {q_norm: self_attn.q_norm, k_norm: self_attn.k_norm}
