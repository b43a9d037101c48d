# Nemotron-H and Nemotron 3: each layer is one block alone, be it Mamba-2, attention, an MLP or experts.
spec_version: 1
model_type: nemotron_h
architectures: [NemotronHForCausalLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {layers_block_type: null, hybrid_override_pattern: null, max_position_embeddings: 4096,
             layer_norm_epsilon: 1e-5, num_key_value_heads: 8, head_dim: 128,
             mamba_num_heads: 128, mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8, conv_kernel: 4,
             use_conv_bias: true, use_bias: false, mamba_hidden_act: silu, time_step_limit: [0.0, .inf],
             mlp_hidden_act: relu2, mlp_bias: false, n_routed_experts: 8, num_experts_per_tok: 2,
             moe_intermediate_size: 7688, moe_shared_expert_intermediate_size: 7688, moe_latent_size: null,
             n_group: 1, topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 1.0}
  aliases: {layers_block_type: layer_types, n_routed_experts: num_local_experts, n_groups: mamba_n_groups,
            conv_kernel: mamba_d_conv, use_conv_bias: mamba_conv_bias, time_step_limit: mamba_dt_limit}
  derived:
    kinds: $layers_block_type or $hybrid_override_pattern or "ME*-"
    num_hidden_layers: len($kinds)

norm: {block: rms_norm, eps: $layer_norm_epsilon}

layer:
  mixer:
    norm: before
    match: $kinds[$layer]
    cases:
      linear_attention | mamba | M:
        block: state_space
        heads: $mamba_num_heads
        head_dim: $mamba_head_dim
        state_size: $ssm_state_size
        groups: $n_groups
        conv_taps: $conv_kernel
        conv_bias: $use_conv_bias
        activation: $mamba_hidden_act
        bias: $use_bias
        step_range: $time_step_limit
      full_attention | attention | *:
        {block: attention, heads: $num_attention_heads, kv_heads: $num_key_value_heads, head_dim: $head_dim}
      mlp | -: {block: mlp, width: $intermediate_size, activation: $mlp_hidden_act, bias: $mlp_bias}
      moe | E:
        block: moe
        gated: false
        experts: $n_routed_experts
        width: $moe_intermediate_size
        activation: $mlp_hidden_act
        latent: {width: $moe_latent_size, bias: $mlp_bias}
        shared: {width: $moe_shared_expert_intermediate_size, bias: $mlp_bias}
        router:
          top_k: $num_experts_per_tok
          scoring: sigmoid
          choice_bias: buffer
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          renormalize: $norm_topk_prob
          scale: $routed_scaling_factor

head: {tied: false}

weights:
  safetensors:
    prefix: [backbone, model, ""]
    embedding: embeddings
    final_norm: norm_f
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: norm
        state_space: {prefix: mixer, gate+x+b+c+step: in_proj, conv: conv1d, log_rate: A_log,
                      step_bias: dt_bias, feedthrough: D, out_norm: norm, out: out_proj}
        attention: {prefix: mixer, q: q_proj, k: k_proj, v: v_proj, out: o_proj}
        mlp: {prefix: mixer, up: up_proj, down: down_proj}
        moe:
          prefix: mixer
          router: gate
          choice_bias: gate.e_score_correction_bias
          latent_in: fc1_latent_proj
          latent_out: fc2_latent_proj
          experts: {prefix: ["experts.{expert}", experts], up: up_proj, down: down_proj}
          shared: {prefix: shared_experts, up: up_proj, down: down_proj}
    skip: [mtp.*]  # the draft head

fuzz:
  values:
    hybrid_override_pattern: [M, "*", "-", E]
    layers_block_type: [linear_attention, full_attention, mlp, moe, mamba, attention]
    mamba_dt_min: [0.002]  # this and the next two only steer initialisation, and must be fractions
    mamba_dt_max: [0.2]
    mamba_dt_init_floor: [0.0002]
