# fairseq's names for the tensors of a decoder.
spec_version: 1

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    positions: embed_positions
    final_norm: layer_norm
    layer:
      prefix: layers.{layer}
      mixer: {norm: self_attn_layer_norm, q: self_attn.q_proj, k: self_attn.k_proj, v: self_attn.v_proj,
              out: self_attn.out_proj}
      ffn: {norm: final_layer_norm, up: fc1, down: fc2}
