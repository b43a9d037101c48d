# Inkling: a learned bias by distance in place of rotary positions, and short convolutions on keys, values and branches.
# Each tensor has two names: transformers', and that of the published files.
spec_version: 1
model_type: inkling_text
architectures: [InklingForCausalLM]

config:
  defaults: {num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128, swa_num_attention_heads: 64,
             swa_num_key_value_heads: 16, swa_head_dim: 128, sliding_window_size: 512, d_rel: 16, rel_extent: 1024,
             log_scaling_n_floor: null, log_scaling_alpha: 0.1, local_layer_ids: null, conv_kernel_size: 4,
             intermediate_size: 24576, moe_intermediate_size: 3072, dense_intermediate_size: null, dense_mlp_idx: 0,
             n_routed_experts: 256, num_experts_per_tok: 6, n_shared_experts: 2, route_scale: 8.0, hidden_act: silu,
             logits_mup_width_multiplier: 24.0, unpadded_vocab_size: null, rms_norm_eps: 1e-6,
             max_position_embeddings: 131072}
  aliases: {sliding_window_size: sliding_window, n_routed_experts: num_local_experts,
            conv_kernel_size: sconv_kernel_size, max_position_embeddings: model_max_length,
            logits_mup_width_multiplier: embedding_multiplier}
  per_layer:
    layer_types: hybrid_sliding if (($layer + 1) % 6 if $local_layer_ids == null else $layer in $local_layer_ids)
      else hybrid
    mlp_layer_types: dense if $layer < $dense_mlp_idx else sparse
  fixed: {shared_expert_sink: true}
  inert: [rms_norm_eps_moe_gate]

norm: {block: rms_norm, eps: $rms_norm_eps}

embedding: {norm: true}

layer:
  mixer:
    norm: before
    output: branch
    block: relative_attention
    distances: {profiles: $d_rel}
    conv: {taps: $conv_kernel_size}
    qk_norm: true
    match: $layer_types[$layer]
    cases:
      hybrid_sliding:
        heads: $swa_num_attention_heads
        kv_heads: $swa_num_key_value_heads
        head_dim: $swa_head_dim
        scale: 1 / $swa_head_dim
        window: $sliding_window_size
        distances: {extent: $sliding_window_size}
      hybrid:
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        scale: 1 / $head_dim
        distances: {extent: $rel_extent}
        temperature:
          match: $log_scaling_n_floor != null
          cases:
            true: {gain: $log_scaling_alpha, start: $log_scaling_n_floor}
            false: null
  mixer_conv: {input: branch, block: skip_convolution, conv_taps: $conv_kernel_size}
  ffn:
    norm: before
    output: branch
    match: $mlp_layer_types[$layer]
    cases:
      dense: {block: gated_mlp, width: $dense_intermediate_size or $intermediate_size, activation: $hidden_act}
      sparse:
        block: scored_shared_moe
        experts: $n_routed_experts
        shared: $n_shared_experts
        width: $intermediate_size if $dense_intermediate_size else $moe_intermediate_size
        activation: $hidden_act
        router: {top_k: $num_experts_per_tok, scoring: sigmoid, choice_bias: buffer}
        scale: $route_scale
  ffn_conv: {input: branch, block: skip_convolution, conv_taps: $conv_kernel_size, gain: true}

head: {tied: false, rows: $unpadded_vocab_size, padding: parameter, scale: 1 / $logits_mup_width_multiplier}

weights:
  safetensors:
    prefix: [model, model.llm]
    embedding: [embed_tokens, embed]
    embedding_norm: [embed_tokens.embed_norm, embed_norm]
    final_norm: norm
    head: [/lm_head, unembed]
    head+head_padding: [/lm_head, unembed]
    layer:
      prefix: layers.{layer}
      mixer:
        norm: [input_layernorm, attn_norm]
        relative_attention:
          prefix: [self_attn, attn]
          q: [q_proj, wq_du]
          k: [k_proj, wk_dv]
          v: [v_proj, wv_dv]
          r: [r_proj, wr_du]
          out: [o_proj, wo_ud]
          q_norm: q_norm
          k_norm: k_norm
          profiles: {name: rel_logits_proj.proj, transpose: true}
          k_conv: {conv: [k_sconv.conv1d, k_sconv]}
          v_conv: {conv: [v_sconv.conv1d, v_sconv]}
      mixer_conv: {conv: [attn_sconv.conv1d, attn_sconv]}
      ffn:
        norm: [post_attention_layernorm, mlp_norm]
        gated_mlp:
          - {prefix: mlp, gate: gate_proj, up: up_proj, down: down_proj}
          - {prefix: mlp, gate+up: {name: w13_dn, ungroup: width}, down: w2_md}
        scored_shared_moe:
          prefix: mlp
          router+shared_router: gate
          choice_bias: [gate.e_score_correction_bias, gate.bias]
          experts:
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
            - {prefix: experts, gate+up: {name: w13_weight, ungroup: width}, down: w2_weight}
          shared:
            - {prefix: shared_experts, gate: gate_proj, up: up_proj, down: down_proj}
            - {prefix: shared_experts, gate+up: {name: shared_w13_weight, ungroup: width}, down: shared_w2_weight}
      ffn_conv: {conv: [mlp_sconv.conv1d, mlp_sconv], gain: [mlp.global_scale, mlp.gate.global_scale]}
    skip: [model.mtp.*]

fuzz:
  values: {logits_mup_width_multiplier: [1.7, 0.6], dense_mlp_idx: [1, 0, 2]}
