# Megatron's names for a layer's tensors. Each key head is stored with its queries and its value.
spec_version: 1

weights:
  safetensors:
    layer:
      mixer: {norm: input_layernorm, q+k+v: {name: self_attention.query_key_value, ungroup: kv_heads},
              out: self_attention.dense}
      ffn: {norm: post_attention_layernorm, up: mlp.dense_h_to_4h, down: mlp.dense_4h_to_h}
