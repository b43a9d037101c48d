# Laguna: balanced experts, softplus gates on attention, and a count of heads for each layer.
spec_version: 1
model_type: laguna
architectures: [LagunaForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/windows, parts/rope_by_kind_only, parts/balanced_experts,
          parts/mlp_layer_types, parts/gguf_routing, parts/gguf_windows, parts/gguf_rope_by_kind,
          parts/gguf_partial_rope]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, max_position_embeddings: 131072, sliding_window: 512,
             gating: true, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512,
             shared_expert_intermediate_size: 512, moe_routed_scaling_factor: 1.0,
             moe_router_logit_softcapping: 0.0}
  if_null:
    rope_parameters: {full_attention: {partial_rotary_factor: 0.5}}
  derived: {first_k_dense_replace: 1}
  per_layer: {layer_types: full_attention, num_attention_heads_per_layer: $num_attention_heads}
  fixed: {moe_apply_router_weight_on_input: false}

layer:
  mixer:
    heads: $num_attention_heads_per_layer[$layer]
    rope: {partial: true}
    output_gate:
      over: per_head if $gating in [true, "per-head"] else per_channel
      function: softplus
      bias: false
  ffn:
    bias: false
    match: $sparse
    cases:
      true:
        router: {choice_bias: parameter, groups: null, renormalize: true, scale: $moe_routed_scaling_factor,
                 soft_cap: $moe_router_logit_softcapping or null}
        shared: {width: $shared_expert_intermediate_size}

weights:
  safetensors:
    layer:
      mixer: {gate: self_attn.g_proj}
      ffn:
        choice_bias: [mlp.experts.e_score_correction_bias, mlp.gate.e_score_correction_bias]
        shared: {prefix: [mlp.shared_expert, mlp.shared_experts]}
  gguf:
    architecture: laguna
    config:
      num_attention_heads_per_layer: at($attention.head_count, $layer)
      num_attention_heads: $config.num_attention_heads_per_layer[0]
      head_dim: $attention.key_length
      gating: $shapes['blk.0.attn_gate.weight'] == [$config.num_attention_heads, $embedding_length]
      moe_routed_scaling_factor: $expert_weights_scale or 1.0
      # With no list, the first of every four layers sees everything.
      _slides: at($attention.sliding_window_pattern, $layer) if $attention.sliding_window_pattern else $layer % 4
      _rope: {partial_rotary_factor: $config.partial_rotary_factor}
      _rope_by_kind:
        sliding_attention:
          partial_rotary_factor: ($rope.dimension_count_swa or $rope.dimension_count) / $config.head_dim
    fixed: {expert_weights_norm: true}
    metadata:
      attention.head_count: $num_attention_heads_per_layer[$layer]
      attention.sliding_window: $sliding_window if sliding_attention in $layer_types else null
      rope.dimension_count_swa: int($head_dim * ($rope_parameters.sliding_attention.partial_rotary_factor or 1))
      expert_weights_norm: true
    names:
      layer:
        mixer: {gate: attn_gate, permuted: $remove}
  mlx:
    layer:
      ffn: {router: [mlp.gate.proj, mlp.gate]}

fuzz:
  values:
    gating: [true, per-element, per-head, false]
    moe_router_logit_softcapping: [0.0, 0.8, 2.5]
    output_router_logits: [false]  # with no sparse layer, transformers cannot work out its balancing loss
