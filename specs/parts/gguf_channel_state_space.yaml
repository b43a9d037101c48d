# GGUF's names for Mamba-1's state space, over parts/gguf.
spec_version: 1

weights:
  gguf:
    names:
      layer:
        mixer:
          channel_state_space:
            x+gate: ssm_in
            conv: ssm_conv1d
            step_latent+b+c: ssm_x
            step_norm: ssm_dt_norm
            b_norm: ssm_b_norm
            c_norm: ssm_c_norm
            step: ssm_dt
            log_rate: {name: ssm_a, bare: true}
            feedthrough: {name: ssm_d, bare: true}
            out: ssm_out
            stored_as: {log_rate: negative_exp}
