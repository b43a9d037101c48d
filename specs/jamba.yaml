# Jamba: Mamba-1 with a few layers of attention that has no positions, and experts in some layers.
spec_version: 1
model_type: jamba
architectures: [JambaForCausalLM]
extends: [parts/gguf, parts/gguf_hybrid, parts/gguf_channel_state_space, parts/gguf_experts]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 8, head_dim: $hidden_size // $num_attention_heads, hidden_act: silu,
             rms_norm_eps: 1e-6, max_position_embeddings: 262144, attn_layer_period: 8, attn_layer_offset: 4,
             num_experts: 16, num_experts_per_tok: 2, expert_layer_period: 2, expert_layer_offset: 1,
             mamba_expand: 2, mamba_d_state: 16, mamba_dt_rank: auto, mamba_d_conv: 4, mamba_conv_bias: true,
             mamba_proj_bias: false}
  aliases: {num_experts: num_local_experts}
  constraints:
    $attn_layer_offset < $attn_layer_period: the first layer of attention must lie within the period
    $expert_layer_offset < $expert_layer_period: the first layer of experts must lie within the period

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    match: $layer % $attn_layer_period == $attn_layer_offset
    cases:
      true: {block: attention, heads: $num_attention_heads, kv_heads: $num_key_value_heads, head_dim: $head_dim}
      false:
        block: channel_state_space
        width: $mamba_expand * $hidden_size
        state_size: $mamba_d_state
        step_rank: ceil($hidden_size / 16) if $mamba_dt_rank == auto else $mamba_dt_rank
        conv_taps: $mamba_d_conv
        conv_bias: $mamba_conv_bias
        activation: $hidden_act
        bias: $mamba_proj_bias
        selection_norm: true
  ffn:
    norm: before
    match: $num_experts > 1 and $layer % $expert_layer_period == $expert_layer_offset
    cases:
      true:
        block: moe
        experts: $num_experts
        width: $intermediate_size
        activation: $hidden_act
        router: {top_k: $num_experts_per_tok}
      false: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: final_layernorm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm
        attention: {prefix: self_attn, q: q_proj, k: k_proj, v: v_proj, out: o_proj}
        channel_state_space: {prefix: mamba, x+gate: in_proj, conv: conv1d, step_latent+b+c: x_proj,
                              step_norm: dt_layernorm, b_norm: b_layernorm, c_norm: c_layernorm, step: dt_proj,
                              log_rate: A_log, feedthrough: D, out: out_proj}
      ffn:
        norm: pre_ff_layernorm
        gated_mlp: {prefix: feed_forward, gate: gate_proj, up: up_proj, down: down_proj}
        moe:
          prefix: feed_forward
          router: router
          experts:  # one by one, or stacked
            - {prefix: "experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
  gguf:
    architecture: jamba
    config:
      _attends: $config._kv_heads[$layer] > 0
      _attending: positions($config._attends, true) or [$block_count]
      attn_layer_offset: $config._attending[0]
      attn_layer_period: $config._attending[1] - $config._attending[0] if len($config._attending) > 1
        else $block_count + 1
      _routes: $shapes['blk.{layer}.ffn_gate_inp.weight'] != null
      _routing: positions($config._routes, true) or [$block_count]
      expert_layer_offset: $config._routing[0]
      expert_layer_period: $config._routing[1] - $config._routing[0] if len($config._routing) > 1
        else $block_count + 1
      head_dim: ($shapes['blk.*.attn_output.weight'] or [0, $embedding_length])[1] // $attention.head_count
      mamba_expand: $ssm.inner_size // $embedding_length
      mamba_d_state: $ssm.state_size
      mamba_dt_rank: $ssm.time_step_rank
      mamba_d_conv: $ssm.conv_kernel
      mamba_conv_bias: $shapes['blk.*.ssm_conv1d.bias'] != null
      mamba_proj_bias: $shapes['blk.*.ssm_in.bias'] != null
    derived: {recurrent: $layer % $attn_layer_period != $attn_layer_offset}
    metadata:
      ssm.inner_size: $mamba_expand * $hidden_size
      ssm.time_step_rank: ceil($hidden_size / 16) if $mamba_dt_rank == auto else $mamba_dt_rank
    cautions:
      $mamba_expand == 2: llama.cpp needs a state space of twice the hidden size
      $mamba_conv_bias and not $mamba_proj_bias: llama.cpp has a bias on the convolution, and none on the projections
      $num_attention_heads * $head_dim == $hidden_size: llama.cpp needs heads that fill the hidden size here

fuzz:
  values: {attn_layer_period: [2, 3, 1], attn_layer_offset: [1, 0, 2], expert_layer_period: [2, 3, 1],
           expert_layer_offset: [1, 0, 2], num_experts: [4, 6, 3, 1]}
