# GLM-4 9B and GLM-Edge: llama with neighbouring channels rotated, in half of each head.
spec_version: 1
model_type: glm
architectures: [GlmForCausalLM]
extends: [parts/decoder, parts/gguf_partial_rope]

config:
  defaults: {num_key_value_heads: 2, head_dim: 128, attention_bias: true, rms_norm_eps: 1.5625e-7,
             partial_rotary_factor: 0.5, max_position_embeddings: 131072}

layer:
  mixer: {out_bias: false, rope: {layout: interleaved, partial: true}}
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      ffn: {gate+up: mlp.gate_up_proj}
  gguf:
    architecture: chatglm
    config:
      attention_bias: $config._qkv_bias
      # The converter writes the hidden size if the config has no seq_length.
      max_position_embeddings: max($context_length, 2048) if $context_length == $embedding_length else $context_length
    metadata: {context_length: $max_position_embeddings}
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {gate: $remove, up: $remove, gate+up: ffn_up}

fuzz:
  values:  # transformers cannot run with null
    num_key_value_heads: [1, 2, 3, 4, 6]
    head_dim: [8, 16, 12, 24, 40]
