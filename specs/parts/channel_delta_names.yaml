# The tensors of a model that mixes channel_delta_net with latent attention, beside bias-balanced experts.
# Where there are two names, one is the makers' and one is transformers'.
spec_version: 1

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm
        channel_delta_net:
          prefix: self_attn
          q: q_proj
          k: k_proj
          v: v_proj
          conv: [q_conv1d + k_conv1d + v_conv1d, conv1d]
          beta: b_proj
          decay_latent: [f_a_proj, forget_gate.f_a_proj]
          decay: [f_b_proj, forget_gate.f_b_proj]
          log_rate: [A_log, forget_gate.A_log]
          decay_bias: [dt_bias, forget_gate.dt_bias]
          gate_latent: g_a_proj
          gate: g_b_proj
          out_norm: o_norm
          out: o_proj
        latent_attention:
          prefix: self_attn
          q_latent: q_a_proj
          q_norm: q_a_layernorm
          q: [q_b_proj, q_proj]
          kv_latent+k_rope: kv_a_proj_with_mqa
          kv_norm: kv_a_layernorm
          k+v: {name: kv_b_proj, ungroup: heads}
          out: o_proj
      ffn:
        norm: post_attention_layernorm
        gated_mlp: {prefix: mlp, gate: gate_proj, up: up_proj, down: down_proj}
        moe:
          prefix: mlp
          router: gate
          choice_bias: gate.e_score_correction_bias
          experts:  # one by one, or stacked
            - {prefix: "experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
          shared: {prefix: shared_experts, gate: gate_proj, up: up_proj, down: down_proj}
