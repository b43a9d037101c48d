# Ling 3: Kimi delta attention with a bounded decay, and a layer of gated latent attention at the end of each group.
spec_version: 1
model_type: bailing_hybrid
architectures: [BailingHybridForCausalLM]
extends: [parts/channel_delta_names, parts/gguf, parts/gguf_expert_groups, parts/gguf_latent_attention,
          parts/gguf_channel_delta_net]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: silu, rms_norm_eps: 1e-6, max_position_embeddings: 262144, rope_theta: 6000000.0,
             layer_group_size: 6, head_dim: 128, short_conv_kernel_size: 4, kda_safe_gate: true, kda_lower_bound: -5.0,
             # transformers saves these three, and writes the width of the rotary key over head_dim.
             linear_num_heads: $num_attention_heads, linear_head_dim: $head_dim,
             linear_conv_kernel_dim: $short_conv_kernel_size,
             kv_lora_rank: 512, q_lora_rank: null, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
             attention_bias: false, first_k_dense_replace: 2, num_experts: 512, num_experts_per_tok: 8,
             moe_intermediate_size: 768, n_shared_experts: 1, n_group: 8, topk_group: 4, norm_topk_prob: true,
             routed_scaling_factor: 2.5, num_nextn_predict_layers: 1}
  aliases: {max_position_embeddings: model_max_length, num_experts: num_local_experts,
            num_experts_per_tok: num_experts_per_token, n_shared_experts: num_shared_experts,
            n_group: num_expert_group, norm_topk_prob: moe_renormalize, num_nextn_predict_layers: num_mtp_layers,
            expert_swiglu_limit_list: swiglu_limits, share_expert_swiglu_limit_list: swiglu_limits_shared}
  per_layer:
    layer_types: linear_attention if ($layer + 1) % $layer_group_size else full_attention
    mlp_layer_types: dense if $layer < $first_k_dense_replace else sparse
    expert_swiglu_limit_list: 0
    share_expert_swiglu_limit_list: 0
  derived:
    yarn_weight: $rope_parameters.rope_type != default and $rope_parameters.mscale_all_dim
    yarn_gain: 1 + 0.1 * $yarn_weight * log(max($rope_parameters.factor, 1)) if $yarn_weight else 1

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    match: $layer_types[$layer]
    cases:
      linear_attention:
        block: channel_delta_net
        heads: $linear_num_heads
        head_dim: $linear_head_dim
        conv_taps: $linear_conv_kernel_dim
        activation: $hidden_act
        log_decay_floor: $kda_lower_bound if $kda_safe_gate else null
      full_attention:
        block: latent_attention
        heads: $num_attention_heads
        kv_rank: $kv_lora_rank
        q_rank: $q_lora_rank
        key_dim: $qk_nope_head_dim
        rope_dim: $qk_rope_head_dim
        value_dim: $v_head_dim
        bias: $attention_bias
        latent_norm: {eps: 1e-6}
        rope: {settings: $rope_parameters, layout: interleaved}
        scores: {factor: $yarn_gain ** 2}
        output_gate: per_head
  ffn:
    norm: before
    match: $mlp_layer_types[$layer]
    cases:
      dense: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act}
      sparse:
        block: moe
        experts: $num_experts
        width: $moe_intermediate_size
        activation: {function: $hidden_act, limit: "$expert_swiglu_limit_list[$layer] or null", limit_after: true}
        router:
          top_k: $num_experts_per_tok
          scoring: sigmoid
          choice_bias: buffer
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          renormalize: $norm_topk_prob
          scale: $routed_scaling_factor
        shared:
          width: $moe_intermediate_size * $n_shared_experts
          activation:
            {function: $hidden_act, limit: "$share_expert_swiglu_limit_list[$layer] or null", limit_after: true}

head: {tied: false}

weights:
  safetensors:
    embedding: [word_embeddings, embed_tokens]
    layer:
      mixer:
        channel_delta_net: {prefix: [attention, self_attn], decay: [f_proj, forget_gate.f_proj], gate: g_proj,
                            out: [o_proj, dense]}
        latent_attention: {prefix: [attention, self_attn], gate: g_proj, out: [dense, o_proj]}
      ffn:
        moe: {choice_bias: [gate.expert_bias, gate.e_score_correction_bias]}
    draft_layers: $num_nextn_predict_layers
  gguf:
    architecture: bailingmoe3
    config:
      kda_lower_bound: $kda.gate_lower_bound
      expert_swiglu_limit_list: at($swiglu_clamp_exp, $layer) or 0
      share_expert_swiglu_limit_list: at($swiglu_clamp_shexp, $layer) or 0
    fixed: {kda.safe_gate: true}
    metadata:
      kda.safe_gate: true
      kda.head_dim: $linear_head_dim
      ssm.conv_kernel: $linear_conv_kernel_dim
      expert_shared_feed_forward_length: $moe_intermediate_size * $n_shared_experts
      swiglu_clamp_exp: $expert_swiglu_limit_list[$layer]
      swiglu_clamp_shexp: $share_expert_swiglu_limit_list[$layer]
    names:
      layer:
        mixer:
          channel_delta_net:
            conv: {shape: [1, -1, 1, $linear_conv_kernel_dim]}
            decay: ssm_f_a
            gate: ssm_g_a
            stored_as: {log_rate: exp}
  mlx:
    layer:
      ffn: {moe: {router: gate.gate_proj}}

fuzz:
  values:
    num_key_value_heads: [$num_attention_heads]  # transformers fails on any other count
    expert_swiglu_limit_list: [0, 0.8, 2.5]
    share_expert_swiglu_limit_list: [0, 0.6, 1.9]
  always: [num_key_value_heads, pad_token_id]
