# Gemma 3 without vision: Gemma 2 with normalised queries and keys, and its own rotary base in sliding layers.
spec_version: 1
model_type: gemma3_text
architectures: [Gemma3ForCausalLM]
extends: [gemma2, parts/qk_norm, parts/rope_by_kind, parts/gguf_rope_by_kind]

config:
  defaults: {vocab_size: 262208, num_attention_heads: 8, final_logit_softcapping: null,
             sliding_window_pattern: 6, rope_theta: 1000000.0, rope_local_base_freq: 10000.0,
             max_position_embeddings: 131072}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % $sliding_window_pattern else full_attention
  rope_by_kind:
    full_attention: {partial_rotary_factor: $partial_rotary_factor}
    sliding_attention: {rope_theta: $rope_local_base_freq}

layer:
  mixer: {scores: {soft_cap: $remove}}

weights:
  gguf:
    architecture: gemma3
    config:
      _period: 6
      sliding_window: $attention.sliding_window or null
      query_pre_attn_scalar: $embedding_length // $attention.head_count if $block_count == 62 else $config.head_dim
      attn_logit_softcapping: $remove
      final_logit_softcapping: $final_logit_softcapping or null
      tie_word_embeddings: $shapes['output.weight'] == null
    metadata:  # llama.cpp takes a window to mean that some layer slides
      attention.sliding_window: $sliding_window if sliding_attention in $layer_types else null

fuzz:
  values: {rope_local_base_freq: [50.0, 10000.0]}
