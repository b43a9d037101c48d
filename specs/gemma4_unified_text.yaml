# Gemma 4's text model in its plain form. Global layers have heads of their own shape and may use keys as
# values; the last layers may read the keys and values of earlier ones.
spec_version: 1
model_type: gemma4_unified_text
architectures: [Gemma4UnifiedForCausalLM]
extends: [parts/decoder, parts/post_norms, parts/qk_norm, parts/gguf_windows, parts/gguf_rope_by_kind]

config:
  defaults: {num_key_value_heads: 4, head_dim: 256, global_head_dim: 512, num_global_key_value_heads: null,
             per_layer_config: null, attention_k_eq_v: false, num_kv_shared_layers: 0,
             use_double_wide_mlp: false, hidden_activation: gelu_pytorch_tanh, sliding_window: 1024,
             final_logit_softcapping: null, tie_word_embeddings: true, max_position_embeddings: 262144}
  if_null:
    rope_parameters:
      full_attention: {rope_type: proportional, partial_rotary_factor: 0.25, rope_theta: 1000000.0}
      sliding_attention: {rope_theta: 10000.0}
  rope_by_kind: {full_attention: {}, sliding_attention: {}}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % 6 else full_attention
  layer_overrides: [head_dim, num_key_value_heads]
  derived:
    kind: full_attention if $layer == $num_hidden_layers - 1 else $layer_types[$layer]
    shares: $layer >= $num_hidden_layers - $num_kv_shared_layers
  fixed: {use_bidirectional_attention: [null, vision]}  # among image tokens only

embedding: {scale: sqrt($hidden_size)}

layer:
  mixer:
    norm: [before, after]
    scores: {scale: 1.0}
    values: {norm: {weight: false}}
    shared_kv: $shares
    rope:
      settings: $rope_parameters[$kind]
    match: $kind
    cases:
      sliding_attention: {window: $sliding_window}
      full_attention:
        values: {from_keys: $attention_k_eq_v}
        match: $per_layer_config == null  # it replaces the two older keys
        cases:
          true:
            head_dim: $global_head_dim
            kv_heads: ($attention_k_eq_v and $num_global_key_value_heads) or $num_key_value_heads
  ffn:
    norm: [before, after]
    width: $intermediate_size * 2 if $use_double_wide_mlp and $shares else $intermediate_size
    activation: $hidden_activation
    bias: false
    learned_scale: buffer

head: {soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    layer:
      ffn: {norm: pre_feedforward_layernorm, learned_scale: layer_scalar}
    skip:  # layers that share still have these in published checkpoints
      - ('*.self_attn.[kv]_*' if $num_kv_shared_layers else null)
  gguf:
    architecture: gemma4
    when: false  # gemma4_text reads them
    config:
      _period: 6
      head_dim: $attention.key_length_swa
      num_key_value_heads: at($attention.head_count_kv, 0)
      per_layer_config:
        head_dim: $attention.key_length_swa if $config._slides[$layer] else $attention.key_length
        num_key_value_heads: at($attention.head_count_kv, $layer)
      _keys_alone: $shapes['blk.{layer}.attn_k.weight'] != null and $shapes['blk.{layer}.attn_v.weight'] == null
      attention_k_eq_v: true in $config._keys_alone
      num_kv_shared_layers: $attention.shared_kv_layers or 0
      intermediate_size: at($feed_forward_length, 0)
      use_double_wide_mlp: at($feed_forward_length, -1) != at($feed_forward_length, 0)
      final_logit_softcapping: $final_logit_softcapping or null
    fixed:
      attention.value_length: $attention.key_length
      rope.dimension_count: $attention.key_length
      attention.value_length_swa: $attention.key_length_swa
      rope.dimension_count_swa: $attention.key_length_swa
      rope.scaling.type: none
      rope.scaling.factor: 1.0
    derived:
      is_global: $kind == full_attention and $per_layer_config == null
      shared_from: $num_hidden_layers - $num_kv_shared_layers - (1 if $kind == full_attention else 2)
    metadata:
      _head_dims: $global_head_dim if $is_global else $head_dim
      attention.key_length: &full $metadata._head_dims[-1]
      attention.value_length: *full
      rope.dimension_count: *full
      attention.key_length_swa: &sliding
        $metadata._head_dims[index($layer_types, 'sliding_attention') if sliding_attention in $layer_types else 0]
      attention.value_length_swa: *sliding
      rope.dimension_count_swa: *sliding
      attention.head_count_kv: ($is_global and $attention_k_eq_v and $num_global_key_value_heads)
        or $num_key_value_heads
      attention.sliding_window_pattern: $kind == sliding_attention
      feed_forward_length: $intermediate_size * 2 if $use_double_wide_mlp and $shares else $intermediate_size
      embedding_length_per_layer_input: $hidden_size_per_layer_input or 0
      rope.scaling.type: null  # the table holds any scaling
      rope.scaling.factor: null
    vectors:
      rope_freqs.weight: rope_divisors($rope_settings, $metadata._head_dims[-1])
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
      not $shares or $layer_types[$shared_from] == $kind:
        llama.cpp shares the keys of the last two layers that have any, which must be a sliding one and then a full one
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {learned_scale: layer_output_scale}
      skip: [rope_freqs.weight, "'*.attn_[kv][._]*' if $num_kv_shared_layers else null"]

fuzz:
  always: [global_head_dim, num_kv_shared_layers]
  values:
    num_hidden_layers: [4, 7, 8, 5, 2]  # enough for some to share
    num_kv_shared_layers: [2, 1, 0, 3, 4]
    num_global_key_value_heads: [1, 2, null]
    per_layer_config:
      - {"01": {head_dim: 10}, "03": {head_dim: 10}}
      - {"1": {head_dim: 10, num_key_value_heads: 1}}
    rope_parameters:  # this model has no old keys
      - null
      - {full_attention: {rope_type: proportional, partial_rotary_factor: 0.6, factor: 2.0, rope_theta: 50.0},
         sliding_attention: {rope_type: default, rope_theta: 100.0}}
      - {full_attention: {rope_type: linear, factor: 8.0, rope_theta: 500.0},
         sliding_attention: {rope_type: proportional, rope_theta: 100.0}}
  assume:
    not $per_layer_config or ($head_dim == 10) == ($kind == full_attention):
      transformers needs all layers of a kind to be alike
