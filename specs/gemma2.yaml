# Gemma 2: norms on both sides of each branch, a window in every other layer, and capped scores and logits.
spec_version: 1
model_type: gemma2
architectures: [Gemma2ForCausalLM]
extends: [llama, parts/post_norms, parts/windows, parts/gguf_windows]

config:
  defaults: {num_key_value_heads: 4, head_dim: 256, hidden_activation: gelu_pytorch_tanh,
             query_pre_attn_scalar: 256, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0,
             tie_word_embeddings: true, max_position_embeddings: 8192}
  per_layer:
    layer_types: full_attention if $layer % 2 else sliding_attention
  fixed: {use_bidirectional_attention: false}

norm: {zero_centered: true}

embedding: {scale: sqrt($hidden_size)}

layer:
  mixer:
    norm: [before, after]
    scores: {scale: $query_pre_attn_scalar ** -0.5, soft_cap: $attn_logit_softcapping}
  ffn: {norm: [before, after], activation: $hidden_activation, bias: false}

head: {soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    layer:
      ffn: {norm: pre_feedforward_layernorm}
  gguf:
    architecture: gemma2
    config:
      _period: 2
      sliding_window: $attention.sliding_window or 4096
      # No key holds it. llama.cpp knows the 27B model, in which it differs, by its count of layers.
      query_pre_attn_scalar: $embedding_length // $attention.head_count if $block_count == 46 else $config.head_dim
      attn_logit_softcapping: $attn_logit_softcapping or 50.0
      final_logit_softcapping: $final_logit_softcapping or 30.0
      tie_word_embeddings: true
    vectors: $remove
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
    names:
      stored_as: {final_norm: one_plus}
      layer:
        mixer: {permuted: $remove, stored_as: {norm | post_norm | q_norm | k_norm: one_plus}}
        ffn: {stored_as: {norm | post_norm: one_plus}}

fuzz:
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
