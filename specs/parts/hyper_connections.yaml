# Manifold-constrained hyper-connections around the mixer and the FFN, under two names for each tensor.
spec_version: 1

config:
  defaults: {hc_mult: 4, hc_eps: 1e-6, hc_sinkhorn_iters: 20}

residual: {block: hyper_connections, streams: $hc_mult, eps: $hc_eps, sinkhorn_iterations: $hc_sinkhorn_iters}

weights:
  safetensors:
    residual:
      projection: [hc_head.hc_fn, hc_head_fn]
      scale: [hc_head.hc_scale, hc_head_scale]
      offset: [hc_head.hc_base, hc_head_base]
    layer:
      mixer:
        residual:
          projection: [attn_hc.fn, hc_attn_fn]
          scale: [attn_hc.scale, hc_attn_scale]
          offset: [attn_hc.base, hc_attn_base]
      ffn:
        residual:
          projection: [ffn_hc.fn, hc_ffn_fn]
          scale: [ffn_hc.scale, hc_ffn_scale]
          offset: [ffn_hc.base, hc_ffn_base]
