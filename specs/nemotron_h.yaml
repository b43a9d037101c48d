# Nemotron-H and Nemotron 3: each layer is one block alone, be it Mamba-2, attention, an MLP or experts.
spec_version: 1
model_type: nemotron_h
architectures: [NemotronHForCausalLM]
extends: [parts/gguf, parts/gguf_hybrid, parts/gguf_state_space, parts/gguf_expert_groups]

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

training: {dropout: {hidden_dropout: []}}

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
  gguf:
    architecture: [nemotron_h, nemotron_h_moe]
    config:
      layers_block_type: moe if $shapes['blk.{layer}.ffn_gate_inp.weight']
        else mlp if $shapes['blk.{layer}.ffn_up.weight']
        else full_attention if $config._kv_heads[$layer] else linear_attention
      layer_norm_epsilon: $attention.layer_norm_rms_epsilon or $attention.layer_norm_epsilon
      intermediate_size: ($shapes['blk.*.ffn_up.weight'] or [1])[0]
      mlp_bias: $shapes['blk.*.ffn_up*.bias'] != null
      mamba_num_heads: $ssm.time_step_rank
      mamba_head_dim: $ssm.inner_size // $ssm.time_step_rank
      ssm_state_size: $ssm.state_size
      use_bias: $config.mamba_proj_bias
      num_experts: $remove
      num_local_experts: $expert_count or 0
      num_experts_per_tok: $expert_used_count or 0
      moe_intermediate_size: $expert_feed_forward_length or 0
      moe_shared_expert_intermediate_size: $expert_shared_feed_forward_length or 0
      moe_latent_size: $moe_latent_size or null
    fixed: {rope.dimension_count: $remove}
    inert:
      rope.*: there are no positions
      feed_forward_length: the tensors say which layers have an MLP, and how wide
    derived:
      recurrent: $kinds[$layer] not in [full_attention, attention, '*']
      has_experts: moe in $kinds or E in $kinds
      drops_groups: $has_experts and $topk_group < $n_group
    metadata:
      outer.general.architecture: nemotron_h_moe if $has_experts else nemotron_h
      attention.layer_norm_epsilon: $layer_norm_epsilon
      feed_forward_length: $moe_intermediate_size if $kinds[$layer] in [moe, E]
        else $intermediate_size if $kinds[$layer] in [mlp, '-'] else 0
      ssm.inner_size: $mamba_num_heads * $mamba_head_dim
      expert_count: $n_routed_experts if $has_experts else null
      expert_used_count: $num_experts_per_tok if $has_experts else null
    cautions:
      not $has_experts or not $mlp_bias and $kinds[$layer] not in [mlp, '-']:
        llama.cpp has neither plain MLPs nor biases beside these experts
    names:
      layer:
        mixer:  # the converter reorders queries and keys alike, which changes no score
          state_space: {out_norm: {shape: [$n_groups, -1]}}
          mlp: {up: ffn_up, down: ffn_down}
          moe:
            router: ffn_gate_inp
            choice_bias: exp_probs_b.bias
            latent_in: ffn_latent_down
            latent_out: ffn_latent_up
            experts: {up: ffn_up_exps, down: ffn_down_exps}
            shared: {up: ffn_up_shexp, down: ffn_down_shexp}
        ffn: $remove

fuzz:
  values:
    hybrid_override_pattern: [M, "*", "-", E]
    layers_block_type: [linear_attention, full_attention, mlp, moe, mamba, attention]
    mamba_dt_min: [0.002]  # this and the next two only steer initialisation, and must be fractions
    mamba_dt_max: [0.2]
    mamba_dt_init_floor: [0.0002]
