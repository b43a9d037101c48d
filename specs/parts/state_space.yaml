# A state space in place of llama's attention in every layer where `recurrent` holds, under Bamba's keys.
spec_version: 1

config:
  defaults: {mamba_expand: 2, mamba_n_heads: 128, mamba_d_head: auto, mamba_d_state: 256, mamba_n_groups: 1,
             mamba_d_conv: 4, mamba_conv_bias: true, mamba_proj_bias: false, time_step_limit: [0.0, .inf]}
  derived: {recurrent: true, scan_width: $mamba_expand * $hidden_size}
  constraints:
    $scan_width % $mamba_n_heads == 0: the state space's heads must divide its width
    $mamba_d_head in [auto, $scan_width // $mamba_n_heads]: the state space's heads must fill its width

layer:
  mixer:
    match: $recurrent
    cases:
      true:
        block: state_space
        heads: $mamba_n_heads
        head_dim: $scan_width // $mamba_n_heads
        state_size: $mamba_d_state
        groups: $mamba_n_groups
        conv_taps: $mamba_d_conv
        conv_bias: $mamba_conv_bias
        activation: $hidden_act
        bias: $mamba_proj_bias
        step_range: $time_step_limit

weights:
  safetensors:
    layer:
      mixer:
        state_space: {prefix: mamba, gate+x+b+c+step: in_proj, conv: conv1d, log_rate: A_log,
                      step_bias: dt_bias, feedthrough: D, out_norm: norm, out: out_proj}

fuzz:
  values: {mamba_d_head: [auto, $scan_width // $mamba_n_heads], mamba_chunk_size: [16, 7, 64]}
  assume:
    $time_step_limit: transformers declares that it may be null, and then cannot run
