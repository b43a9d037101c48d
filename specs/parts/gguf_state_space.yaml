# Over parts/gguf, for Mamba-2's state space under the keys of parts/state_space.
spec_version: 1

weights:
  gguf:
    config:
      mamba_expand: $ssm.inner_size // $embedding_length
      mamba_n_heads: $ssm.time_step_rank
      mamba_d_state: $ssm.state_size
      mamba_n_groups: $ssm.group_count
      mamba_d_conv: $ssm.conv_kernel
      mamba_conv_bias: $shapes['blk.*.ssm_conv1d.bias'] != null
      mamba_proj_bias: $shapes['blk.*.ssm_in.bias'] != null
    metadata: {ssm.inner_size: $scan_width}
    cautions:
      not ($mamba_proj_bias or $use_bias): llama.cpp has no biases on a state space's projections
    names:
      layer:
        mixer:
          state_space:
            gate+x+b+c+step: ssm_in
            conv: ssm_conv1d
            log_rate: {name: ssm_a, bare: true, shape: [-1, 1]}
            step_bias: ssm_dt.bias
            feedthrough: {name: ssm_d, bare: true, shape: [-1, 1]}
            out_norm: {name: ssm_norm, shape: [$mamba_n_groups, -1]}
            out: ssm_out
            stored_as: {log_rate: negative_exp}
