# Mamba-2 and Codestral Mamba: state-space layers and nothing else.
spec_version: 1
model_type: mamba2
architectures: [Mamba2ForCausalLM]
extends: [parts/gguf, parts/gguf_state_space]

config:
  defaults: {num_heads: 128, head_dim: 64, expand: 2, state_size: 128, n_groups: 8, conv_kernel: 4,
             use_conv_bias: true, use_bias: false, hidden_act: silu, time_step_limit: [0.0, .inf],
             layer_norm_epsilon: 1e-5,
             max_position_embeddings: 262144}  # the model has no limit; this is what Codestral was tested to
  constraints:
    $num_heads * $head_dim == $expand * $hidden_size: the heads must fill the expanded width

norm: {block: rms_norm, eps: $layer_norm_epsilon}

layer:
  mixer:
    norm: before
    block: state_space
    heads: $num_heads
    head_dim: $head_dim
    state_size: $state_size
    groups: $n_groups
    conv_taps: $conv_kernel
    conv_bias: $use_conv_bias
    activation: $hidden_act
    bias: $use_bias
    step_range: $time_step_limit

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
        state_space: {prefix: mixer, gate+x+b+c+step: in_proj, conv: conv1d, log_rate: A_log,
                      step_bias: dt_bias, feedthrough: D, out_norm: norm, out: out_proj}
  gguf:
    architecture: mamba2
    config:
      expand: $config.mamba_expand
      num_heads: $ssm.time_step_rank
      head_dim: $ssm.inner_size // $ssm.time_step_rank
      state_size: $ssm.state_size
      n_groups: $ssm.group_count
      conv_kernel: $ssm.conv_kernel
      layer_norm_epsilon: $attention.layer_norm_rms_epsilon
      use_conv_bias: $config.mamba_conv_bias
      use_bias: $config.mamba_proj_bias
    fixed: {attention.value_length: $remove, rope.dimension_count: $remove}
    metadata:
      feed_forward_length: 0
      attention.head_count: 0
      attention.value_length: null
      ssm.inner_size: $num_heads * $head_dim
    cautions:
      $use_conv_bias: llama.cpp needs the convolution's bias here
    names:
      layer:
        mixer:
          state_space: {out_norm: {shape: [$n_groups, -1]}}

fuzz:
  values: {head_dim: [$expand * $hidden_size // $num_heads]}
  always: [head_dim, num_heads]
