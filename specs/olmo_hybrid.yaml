# OLMo Hybrid: three pre-norm layers of Gated DeltaNet to each layer of olmo2.
spec_version: 1
model_type: olmo_hybrid
architectures: [OlmoHybridForCausalLM]
extends: olmo2

config:
  defaults: {rms_norm_eps: 1e-6, max_position_embeddings: 65536, linear_conv_kernel_dim: 4,
             linear_allow_neg_eigval: true, rope_parameters.rope_theta: $rope_theta}
  if_null:
    linear_num_key_heads: $num_attention_heads
    linear_num_value_heads: $num_attention_heads
    linear_key_head_dim: int(0.75 * $hidden_size / $linear_num_key_heads)
    linear_value_head_dim: 2 * $linear_key_head_dim
  per_layer:
    layer_types: full_attention if $layer % 4 == min(3, $num_hidden_layers - 1) else linear_attention

layer:
  mixer:
    rope: {match: $rope_parameters.rope_theta, cases: {false: null}}  # a base of null means no positions
  match: $layer_types[$layer]
  cases:
    full_attention: {}
    linear_attention:
      mixer:
        norm: before
        block: gated_delta_net
        key_heads: $linear_num_key_heads
        value_heads: $linear_num_value_heads
        key_dim: $linear_key_head_dim
        value_dim: $linear_value_head_dim
        conv_taps: $linear_conv_kernel_dim
        activation: $hidden_act
        beta_scale: 2 if $linear_allow_neg_eigval else 1
        out_norm: {eps: 1e-5}
      ffn: {norm: before}

weights:
  safetensors:
    layer:
      mixer:
        norm: [attention_layer_norm, input_layernorm]
        post_norm: [post_attention_layernorm, feedforward_layer_norm]
        gated_delta_net: {prefix: linear_attn, q: q_proj, k: k_proj, v: v_proj, gate: g_proj, beta: b_proj,
                          decay: a_proj, conv: [q_conv1d + k_conv1d + v_conv1d, conv1d], log_rate: A_log,
                          decay_bias: dt_bias, out_norm: o_norm, out: o_proj}
      ffn: {norm: [feedforward_layer_norm, post_attention_layernorm]}

fuzz:
  values: {rope_theta: [10000.0, null, 100.0]}
  always: [pad_token_id]  # its default lies past a small vocabulary
