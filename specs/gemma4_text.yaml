# Gemma 4's text model, with a further input for each layer (E2B, E4B) or experts beside the MLP (26B-A4B).
spec_version: 1
model_type: gemma4_text
architectures: [Gemma4ForCausalLM]
extends: gemma4_unified_text

config:
  defaults: {hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, enable_moe_block: false,
             num_experts: null, top_k_experts: null, moe_intermediate_size: null,
             sliding_window: 512, max_position_embeddings: 131072}
  constraints:
    not $hidden_size_per_layer_input or $vocab_size_per_layer_input == $vocab_size:
      the layers' table must have a row for each token

embedding:
  per_layer:
    match: $hidden_size_per_layer_input
    cases:
      true: {width: $hidden_size_per_layer_input, table_scale: sqrt($hidden_size_per_layer_input),
             projection_scale: $hidden_size ** -0.5, norm: true, scale: 0.7071067811865476}  # 1 / sqrt(2)

layer:
  ffn:
    learned_scale: false if $hidden_size_per_layer_input else buffer
  routed:
    match: $enable_moe_block
    cases:
      true:
        parallel: true
        norm: [after, joint]
        block: moe
        experts: $num_experts
        width: $moe_intermediate_size
        activation: $hidden_activation
        input_norm: true
        router: {top_k: $top_k_experts, renormalize: true, norm: true, logit_scale: $hidden_size ** -0.5,
                 expert_gains: true}
  layer_input:
    match: $hidden_size_per_layer_input
    cases:
      true: {norm: after, block: gated_layer_input, activation: $hidden_activation, learned_scale: buffer}

weights:
  safetensors:
    layer_table: embed_tokens_per_layer
    layer_projection: per_layer_model_projection
    layer_projection_norm: per_layer_projection_norm
    layer:
      ffn:
        post_norm: post_feedforward_layernorm_1 if $enable_moe_block else post_feedforward_layernorm
      routed:
        input_norm: pre_feedforward_layernorm_2
        post_norm: post_feedforward_layernorm_2
        joint_norm: post_feedforward_layernorm
        router: router.proj
        router_norm: router.scale
        expert_gains: router.per_expert_scale
        experts: {prefix: experts, gate+up: gate_up_proj, down: down_proj}
      layer_input: {gate: per_layer_input_gate, down: per_layer_projection,
                    post_norm: post_per_layer_input_norm, learned_scale: layer_scalar}
  gguf:
    architecture: gemma4
    config:
      hidden_size_per_layer_input: $embedding_length_per_layer_input or 0
      vocab_size_per_layer_input: $config.vocab_size
      enable_moe_block: $shapes['blk.0.ffn_gate_inp.weight'] != null
      num_experts: $expert_count or null
      top_k_experts: $expert_used_count or null
      moe_intermediate_size: $expert_feed_forward_length or null
    fixed: {expert_count: $remove, expert_used_count: $remove}
    metadata:
      expert_count: $num_experts if $enable_moe_block else null
      expert_used_count: $top_k_experts if $enable_moe_block else null
    names:
      layer_table: per_layer_token_embd
      layer_projection: per_layer_model_proj
      layer_projection_norm: per_layer_proj_norm
      layer:
        ffn:
          post_norm: post_ffw_norm_1 if $enable_moe_block else post_ffw_norm
        routed:
          input_norm: pre_ffw_norm_2
          post_norm: post_ffw_norm_2
          joint_norm: post_ffw_norm
          router: ffn_gate_inp
          router_norm: ffn_gate_inp.scale
          expert_gains: ffn_down_exps.scale
          experts: {gate: ffn_gate_exps, up: ffn_up_exps, gate+up: ffn_gate_up_exps, down: ffn_down_exps}
        layer_input: {gate: inp_gate, down: proj, post_norm: post_norm, learned_scale: layer_output_scale}

fuzz:
  always: [global_head_dim, num_kv_shared_layers, vocab_size_per_layer_input,
           num_experts, top_k_experts, moe_intermediate_size]
  values:
    hidden_size_per_layer_input: [0, 6, 20]
    vocab_size_per_layer_input: [$vocab_size]
