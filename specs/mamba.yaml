# Mamba-1: state-space layers and nothing else.
spec_version: 1
model_type: mamba
architectures: [MambaForCausalLM]
extends: [parts/gguf, parts/gguf_channel_state_space]

config:
  defaults: {expand: 2, intermediate_size: $expand * $hidden_size, state_size: 16, time_step_rank: auto,
             conv_kernel: 4, use_conv_bias: true, use_bias: false, hidden_act: silu, layer_norm_epsilon: 1e-5,
             tie_word_embeddings: true,
             max_position_embeddings: 262144}  # the model has no limit

norm: {block: rms_norm, eps: $layer_norm_epsilon}

layer:
  mixer:
    norm: before
    block: channel_state_space
    width: $intermediate_size
    state_size: $state_size
    step_rank: ceil($hidden_size / 16) if $time_step_rank == auto else $time_step_rank
    conv_taps: $conv_kernel
    conv_bias: $use_conv_bias
    activation: $hidden_act
    bias: $use_bias

weights:
  safetensors:
    prefix: [backbone, ""]
    embedding: [embeddings, embedding]
    final_norm: norm_f
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: norm
        channel_state_space: {prefix: mixer, x+gate: in_proj, conv: conv1d, step_latent+b+c: x_proj, step: dt_proj,
                              log_rate: A_log, feedthrough: D, out: out_proj}
  gguf:
    architecture: mamba
    config:
      intermediate_size: $ssm.inner_size
      state_size: $ssm.state_size
      time_step_rank: $ssm.time_step_rank
      conv_kernel: $ssm.conv_kernel
      layer_norm_epsilon: $attention.layer_norm_rms_epsilon
      use_conv_bias: $shapes['blk.0.ssm_conv1d.bias'] != null
      use_bias: $shapes['blk.0.ssm_in.bias'] != null
    metadata:
      feed_forward_length: 0
      attention.head_count: 0
      ssm.time_step_rank: ceil($hidden_size / 16) if $time_step_rank == auto else $time_step_rank
      ssm.dt_b_c_rms: false
    cautions:
      $intermediate_size == 2 * $hidden_size: llama.cpp needs a state space of twice the hidden size
      $use_conv_bias and not $use_bias: llama.cpp has a bias on the convolution, and none on the projections
