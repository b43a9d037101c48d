# ZAYA: attention over convolved queries and keys, and experts that a small network picks, with one choice that is no
# expert at all. Learned vectors shift and scale both terms of each residual sum.
spec_version: 1
model_type: zaya
architectures: [ZayaForCausalLM]

config:
  required: [num_attention_heads]
  defaults: {num_key_value_heads: 2, head_dim: 128, cca_time0: 2, cca_time1: 2, attention_bias: false,
             sliding_window: null, num_experts: 16, moe_intermediate_size: 2048, router_hidden_size: 256,
             hidden_act: silu, rms_norm_eps: 1e-5, lm_head_bias: false, tie_word_embeddings: true,
             max_position_embeddings: 131072}
  if_null:
    rope_parameters:
      hybrid: {rope_theta: 5000000.0, partial_rotary_factor: 0.5}
      hybrid_sliding: {rope_theta: 10000.0, partial_rotary_factor: 0.5}
  rope_by_kind: {hybrid: {}, hybrid_sliding: {}}
  per_layer: {layer_types: hybrid}
  fixed: {num_experts_per_tok: 1}
  constraints:
    $sliding_window or hybrid_sliding not in $layer_types: a sliding layer needs sliding_window

norm: {block: rms_norm, eps: $rms_norm_eps}

embedding: {shift: true, gain: true}

residual: {block: affine_sum}

layer:
  mixer:
    norm: before
    block: convolved_attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    channel_taps: $cca_time0
    head_taps: $cca_time1
    bias: $attention_bias
    rope:
      settings: $rope_parameters[$layer_types[$layer]]
      partial: true
    window:
      match: $layer_types[$layer]
      cases: {hybrid: null, hybrid_sliding: $sliding_window}
  ffn:
    norm: before
    block: moe
    experts: $num_experts
    empty_experts: {count: 1, output: zero}
    width: $moe_intermediate_size
    activation: $hidden_act
    router: {top_k: 1, choice_bias: buffer, network: {width: $router_hidden_size, activation: gelu, carried: true}}

head: {bias: $lm_head_bias}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    embedding_shift: input_hidden_states_bias
    embedding_gain: input_hidden_states_scale
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm
        convolved_attention: {prefix: self_attn, q: qkv_proj.q_proj, k: qkv_proj.k_proj, v: qkv_proj.v_proj_current,
                              v_delayed: qkv_proj.v_proj_delayed, channel_conv: qkv_proj.conv_qk_depthwise,
                              head_conv: qkv_proj.conv_qk_grouped, key_gain: qk_norm.temp, out: o_proj}
        residual: {prefix: post_attention_residual_scale, skip_shift: residual_bias, skip_gain: residual_scale,
                   branch_shift: hidden_states_bias, branch_gain: hidden_states_scale}
      ffn:
        norm: post_attention_layernorm
        router: mlp.gate.router_mlp.out_proj
        choice_bias: mlp.gate.balancing_biases
        router_network: {prefix: mlp.gate, down: down_proj, carry: router_states_scale, norm: router_mlp.norm,
                         first: router_mlp.fc1, second: router_mlp.fc2}
        experts: {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
        residual: {prefix: post_mlp_residual_scale, skip_shift: residual_bias, skip_gain: residual_scale,
                   branch_shift: hidden_states_bias, branch_gain: hidden_states_scale}

fuzz:
  values:
    rope_parameters:  # this model has no old keys
      - null
      - {hybrid: {rope_type: default, rope_theta: 50.0, partial_rotary_factor: 0.5},
         hybrid_sliding: {rope_type: default, rope_theta: 100.0}}
      - {hybrid: {rope_type: linear, factor: 8.0, rope_theta: 500.0},
         hybrid_sliding: {rope_type: default, rope_theta: 100.0, partial_rotary_factor: 0.5}}
