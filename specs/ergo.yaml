# Ergo: sliding layers with rotary positions among layers with none, experts whose outputs are normalised, and residual
# sums that keep their size. Where a tensor has two names, the first is that of the released checkpoints.
spec_version: 1
model_type: ergo
architectures: [ErgoForCausalLM]

config:
  required: [num_attention_heads]
  defaults: {num_key_value_heads: 8, sliding_window: 512, global_attention_every_n_layers: 4,
             global_attention_scale: null, rope_theta: 1000000.0, max_position_embeddings: 524288, rms_norm_eps: 1e-12,
             num_dense_blocks: 1, first_dense_intermediate_size: 32768, shared_intermediate_size: 8192,
             num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 4096,
             moe_routed_scaling_factor: 2.8284271247461903}
  aliases: {sliding_window: local_attention_window}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % $global_attention_every_n_layers else full_attention
    mlp_layer_types: dense if $layer < $num_dense_blocks else sparse
  rope_by_kind:
    sliding_attention: {rope_theta: $rope_theta, rope_scaling: $rope_scaling,
                        partial_rotary_factor: $partial_rotary_factor}
  constraints:
    not $outer.rope_parameters.full_attention: rotary positions are not implemented for the layers that see everything

norm: {block: rms_norm, eps: $rms_norm_eps}
residual: {block: weighted_sum, form: unit}

layer:
  mixer:
    norm: [before, after]
    block: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $hidden_size // $num_attention_heads
    qk_norm: per_head
    match: $layer_types[$layer]
    cases:
      sliding_attention:
        window: $sliding_window
        rope: {settings: $rope_parameters.sliding_attention, layout: interleaved}
      full_attention:
        scores: {factor: 1 if $global_attention_scale == null else $global_attention_scale}
  ffn:
    match: $mlp_layer_types[$layer]
    cases:
      dense: {norm: [before, after], block: mlp, width: $first_dense_intermediate_size, activation: relu2}
      sparse:
        norm: before
        block: moe
        gated: false
        experts: $num_experts
        width: $moe_intermediate_size
        activation: relu2
        expert_norm: true
        router: {top_k: $num_experts_per_tok, scoring: sigmoid, choice_bias: buffer, renormalize: true,
                 scale: $moe_routed_scaling_factor}
  shared_expert:
    match: $mlp_layer_types[$layer] == sparse
    cases:
      true: {parallel: true, norm: [shared, after, joint], block: mlp, width: $shared_intermediate_size,
             activation: relu2}

head: {tied: false}

weights:
  safetensors:
    prefix: ["", model]
    embedding: [tok_embeddings, embed_tokens]
    final_norm: norm
    head: [/output, /lm_head]
    layer:
      prefix: layers.{layer}
      mixer:
        norm: [attention_norm, input_layernorm]
        post_norm: [post_attention_norm, post_attention_layernorm]
        residual: {gain: [post_attention_residual.scale, attention_residual_gate]}
        q+k+v: [attention.wqkv, self_attn.qkv_proj]
        q_norm: [attention.q_norm, self_attn.q_norm]
        k_norm: [attention.k_norm, self_attn.k_norm]
        out: [attention.wo, self_attn.o_proj]
      ffn:
        norm: [ffn_norm, pre_feedforward_layernorm]
        post_norm: [post_ffn_norm, post_feedforward_layernorm]
        residual: {gain: [post_ffn_residual.scale, feedforward_residual_gate]}
        up: [feed_forward.up, mlp.up_proj]
        down: [feed_forward.down, mlp.down_proj]
        router: [{name: feed_forward.gate_kernel, transpose: true}, mlp.gate.linear]
        choice_bias: [feed_forward.router_bias, mlp.gate.e_score_correction_bias]
        expert_norm: [feed_forward.expert_output_norm.scale, mlp.experts.post_expert_norm]
        experts:
          prefix: [feed_forward, mlp.experts]
          up: {name: up_proj, transpose: true}
          down: {name: down_proj, transpose: true}
      shared_expert:
        up: [{name: feed_forward.shared_up_proj, transpose: true}, mlp.shared_experts.up_proj]
        down: [{name: feed_forward.shared_down_proj, transpose: true}, mlp.shared_experts.down_proj]
        post_norm: [feed_forward.shared_expert_output_norm.scale, mlp.shared_experts.norm]
        joint_norm: [post_ffn_norm, post_feedforward_layernorm]

fuzz:
  values:
    global_attention_scale: [1.7, 0.6, null]
    head_dim: [$hidden_size // $num_attention_heads]  # only its rotary table reads it, and fails on any other
  assume:
    $rope_parameters.sliding_attention.truncate != false: transformers does not look for it under a kind
