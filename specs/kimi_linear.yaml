# Kimi Linear: Kimi delta attention, with a few layers of latent attention that has no positions.
spec_version: 1
model_type: kimi_linear
architectures: [KimiLinearForCausalLM]
extends: [parts/channel_delta_names, parts/gguf, parts/gguf_expert_groups, parts/gguf_latent_attention,
          parts/gguf_channel_delta_net]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: silu, rms_norm_eps: 1e-5, max_position_embeddings: 1048576,
             linear_num_heads: 32, linear_head_dim: 128, linear_conv_kernel_dim: 4,
             linear_attn_config.num_heads: $linear_num_heads, linear_attn_config.head_dim: $linear_head_dim,
             linear_attn_config.short_conv_kernel_size: $linear_conv_kernel_dim,
             linear_attn_config.kda_layers: null, linear_attn_config.full_attn_layers: null,
             kv_lora_rank: 512, q_lora_rank: null, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
             attention_bias: false, first_k_dense_replace: 1, num_experts: 256, num_experts_per_tok: 8,
             moe_intermediate_size: 1024, n_shared_experts: 1, n_group: 1, topk_group: 1, norm_topk_prob: true,
             routed_scaling_factor: 2.446}
  aliases: {max_position_embeddings: model_max_length, num_experts: num_local_experts,
            num_experts_per_tok: num_experts_per_token, n_shared_experts: num_shared_experts,
            n_group: num_expert_group, norm_topk_prob: moe_renormalize}
  per_layer:
    layer_types:
      match: $linear_attn_config.kda_layers != null and $linear_attn_config.full_attn_layers != null
      cases:
        true: linear_attention if $layer + 1 in $linear_attn_config.kda_layers else full_attention
        false: full_attention if $layer > 0 and $layer % 4 == 0 else linear_attention
    mlp_layer_types: dense if $layer < $first_k_dense_replace else sparse
  fixed:  # the makers' own code obeys these, and transformers does not
    {mla_use_nope: true, moe_router_activation_func: sigmoid, moe_layer_freq: 1}

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    match: $layer_types[$layer]
    cases:
      linear_attention:
        block: channel_delta_net
        heads: $linear_attn_config.num_heads
        head_dim: $linear_attn_config.head_dim
        conv_taps: $linear_attn_config.short_conv_kernel_size
        activation: $hidden_act
        decay_rank: $linear_attn_config.head_dim
        gate_rank: $linear_attn_config.head_dim
      full_attention:
        block: latent_attention
        heads: $num_attention_heads
        kv_rank: $kv_lora_rank
        q_rank: $q_lora_rank
        key_dim: $qk_nope_head_dim
        rope_dim: $qk_rope_head_dim  # shared by the heads, but not rotated
        value_dim: $v_head_dim
        bias: $attention_bias
        latent_norm: {eps: 1e-6}
  ffn:
    norm: before
    match: $mlp_layer_types[$layer]
    cases:
      dense: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act}
      sparse:
        block: moe
        experts: $num_experts
        width: $moe_intermediate_size
        activation: $hidden_act
        router:
          top_k: $num_experts_per_tok
          scoring: sigmoid
          choice_bias: buffer
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          renormalize: $norm_topk_prob
          scale: $routed_scaling_factor
        shared: {width: $moe_intermediate_size * $n_shared_experts}

head: {tied: false}

weights:
  safetensors:
    layer:
      ffn:
        gated_mlp: {prefix: [mlp, block_sparse_moe]}
        moe:
          prefix: [block_sparse_moe, mlp]
          experts:  # one by one, or stacked
            - {prefix: "experts.{expert}", gate: w1, up: w3, down: w2}
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
  gguf:
    architecture: kimi-linear
    own_head: true
    config: {norm_topk_prob: true}
    cautions:
      not $q_lora_rank: llama.cpp has no latent queries here
  mlx:
    layer:
      mixer: {channel_delta_net: {conv: q_conv.conv + k_conv.conv + v_conv.conv}}
      ffn: {moe: {choice_bias: e_score_correction_bias}}

fuzz:
  values:
    num_key_value_heads: [$num_attention_heads]  # transformers fails on any other count
    # Between them the two lists must name every layer, from 1.
    linear_attn_config.kda_layers: [[1], [1, "min(3, $num_hidden_layers)"]]
    linear_attn_config.full_attn_layers:
      - ["min(2, $num_hidden_layers)", "min(3, $num_hidden_layers)", "min(4, $num_hidden_layers)", $num_hidden_layers]
  always: [num_key_value_heads, pad_token_id]
