# Hy4: several residual streams around gated latent attention, with sinks and an indexer that layers share.
spec_version: 1
model_type: hy_v4
architectures: [HYV4ForCausalLM]
extends: [parts/decoder, parts/token_indexer, parts/balanced_experts, parts/mlp_layer_types, parts/gguf_expert_groups,
          parts/gguf_token_indexer, parts/gguf_hyper_connections]

config:
  defaults: {qk_nope_head_dim: 192, v_head_dim: 256, rms_norm_eps: 1e-5, max_position_embeddings: 262144,
             num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 768, routed_scaling_factor: 2.827,
             index_n_heads: 16, hc_mult: 4, hc_magnitude: 2.0, hc_eps: 1e-6, swiglu_limit: 10.0}
  per_layer:
    indexer_types: full if $layer == 0 or $layer % 4 == 1 else shared
  derived: {first_k_dense_replace: 1}

residual: {block: hyper_connections, streams: $hc_mult, eps: $hc_eps, write_scale: $hc_magnitude, write_eps: $hc_eps}

layer:
  mixer:
    output_gate: per_channel
    scores: {sinks: true}
    select:
      k_norm: {eps: $rms_norm_eps}
      rope: {layout: interleaved, last: true}
      reuse: $indexer_types[$layer] == shared
  ffn:
    bias: false
    match: $sparse
    cases:
      true:
        activation: {function: silu, limit: $swiglu_limit}
        shared: {activation: $hidden_act}

weights:
  safetensors:  # each tensor has its name in memory, its maker's, and the one that transformers saves
    residual:
      prefix: [hc_head, hc_pre.hc_head]
      projection: [hc_fn, hc_head_fn]
      scale: [hc_scale, hc_head_scale]
      offset: [hc_base, hc_head_base]
    layer:
      mixer:
        latent_attention: {gate: [gate_proj, linear_gate], sinks: [sinks, learnable_sink_param]}
        residual:
          - {prefix: attn_hc, projection: fn, scale: scale, offset: base}
          - {prefix: [hc_attn_layer.hc_pre, hc_pre.hc_attn_layer], projection: hc_fn, scale: hc_scale, offset: hc_base}
      ffn:
        gate: [mlp.gate_proj, mlp.linear_gate]
        shared: {gate: [gate_proj, linear_gate]}
        residual:
          - {prefix: ffn_hc, projection: fn, scale: scale, offset: base}
          - {prefix: [hc_mlp_layer.hc_pre, hc_pre.hc_mlp_layer], projection: hc_fn, scale: hc_scale, offset: hc_base}
    skip: ["*.rotary_emb.inv_freq", "*mtp_layers.*"]
  gguf:
    architecture: hy_v4
    own_head: true
    config:
      hc_magnitude: $hyper_connection.magnitude
      swiglu_limit: at($swiglu_clamp_exp, 0) or null
      indexer_types: full if at($attention.indexer.types, $layer) else shared
    metadata:
      swiglu_clamp_exp: $swiglu_limit
      attention.indexer.types: $indexer_types[$layer] != shared
