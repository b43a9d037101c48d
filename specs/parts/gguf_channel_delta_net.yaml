# Over parts/gguf_latent_attention, for Kimi delta attention in the layers that have no key head.
spec_version: 1

weights:
  gguf:
    config:
      layer_types: full_attention if at($attention.head_count_kv, $layer) else linear_attention
      linear_num_heads: ($shapes['blk.*.ssm_beta.weight'] or [$attention.head_count])[0]
      linear_head_dim: $kda.head_dim
      linear_conv_kernel_dim: $ssm.conv_kernel
    metadata:
      attention.head_count_kv: 0 if $layer_types[$layer] == linear_attention else 1
      kda.head_dim: $linear_attn_config.head_dim or $linear_head_dim
      ssm.conv_kernel: $linear_attn_config.short_conv_kernel_size or $linear_conv_kernel_dim
    cautions:
      ($linear_attn_config.num_heads or $linear_num_heads) == $num_attention_heads:
        llama.cpp has one count of heads for both kinds of layer
    names:
      layer:
        mixer:
          channel_delta_net:
            q+k+v: attn_qkv
            q: attn_q
            k: attn_k
            v: attn_v
            conv:
              name: ssm_conv1d_q + ssm_conv1d_k + ssm_conv1d_v
              shape: [1, -1, 1, $linear_attn_config.short_conv_kernel_size]
            beta: ssm_beta
            decay_latent: ssm_f_a
            decay: ssm_f_b
            log_rate: {name: ssm_a, bare: true, shape: [-1, 1]}
            decay_bias: ssm_dt.bias
            gate_latent: ssm_g_a
            gate: ssm_g_b
            out_norm: ssm_norm
            out: attn_output
            stored_as: {log_rate: negative_exp}
