# MiMo-V2-Flash: balanced experts and narrow values. Sliding layers have sinks and twice the key heads.
spec_version: 1
model_type: mimo_v2_flash
architectures: [MiMoV2FlashForCausalLM]
extends: [parts/decoder, parts/windows, parts/rope_by_kind_only, parts/balanced_experts, parts/mlp_layer_types,
          parts/gguf_expert_groups, parts/gguf_windows, parts/gguf_rope_by_kind, parts/gguf_partial_rope]

config:
  defaults: {num_key_value_heads: 4, head_dim: 192, v_head_dim: 128, attention_value_scale: 0.707,
             rms_norm_eps: 1e-5, max_position_embeddings: 131072, sliding_window: 129,
             sliding_window_size: null, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048}
  if_null: {routed_scaling_factor: 1.0}
  derived:
    first_k_dense_replace: 1
    sliding_window: $sliding_window if $sliding_window_size == null else $sliding_window_size + 1
    rotary: $rope_parameters[$layer_types[$layer]]
  per_layer:
    layer_types: sliding_attention if $layer and ($layer + 1) % 6 else full_attention
  rope_by_kind: {full_attention: {rope_theta: 5000000.0}}

layer:
  mixer:
    out_bias: false
    values: {dim: $v_head_dim, scale: 1 if $attention_value_scale == null else $attention_value_scale}
    rope:
      partial: true
      width: int(0.334 * $head_dim) if $rotary[rope_type] == default and not $rotary[partial_rotary_factor]
        else null
    match: $layer_types[$layer] == sliding_attention
    cases:
      true: {kv_heads: 2 * $num_key_value_heads, scores: {sinks: true}}
  ffn:
    bias: false
    match: $sparse
    cases: {true: {shared: null}}

weights:
  safetensors:
    layer:
      mixer: {sinks: [self_attn.attention_sink_bias, self_attn.sinks]}
    skip: [model.mtp.*]  # the draft head
  gguf:
    architecture: mimo2
    own_head: true
    config:
      num_key_value_heads: at($attention.head_count_kv, 0) // (2 if $config._slides[0] else 1)
      v_head_dim: $attention.value_length
      attention_value_scale: $attention.value_scale or 1.0
      attention_bias: $shapes['blk.0.attn_q*.bias'] != null
      mlp_layer_types: sparse if $shapes['blk.{layer}.ffn_gate_inp.weight'] else dense
      norm_topk_prob: true
      routed_scaling_factor: 1.0
      _rope: {partial_rotary_factor: $config.partial_rotary_factor}
      _rope_by_kind:
        sliding_attention: {partial_rotary_factor: $config.partial_rotary_factor}
    fixed: {attention.value_length: $remove, expert_weights_scale: [0.0, 1.0], expert_weights_norm: true}
    derived:
      rotary_width: int($head_dim * ($rope_settings.partial_rotary_factor or (1 if $rope_settings.factor else 0.334)))
    metadata:
      attention.head_count_kv: $num_key_value_heads * (2 if $layer_types[$layer] == sliding_attention else 1)
      attention.value_length: $v_head_dim
      leading_dense_block_count: null
    cautions: $remove
    names: {layer: {mixer: {permuted: $remove}}}
