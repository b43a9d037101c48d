# DeepSeek's sparse attention: an indexer picks the earlier tokens that latent attention sees.
spec_version: 1
extends: latent_attention

config:
  defaults: {index_topk: 2048, index_n_heads: 64, index_head_dim: 128}

layer:
  mixer:
    rope: {layout: interleaved}
    select:
      budget: $index_topk
      heads: $index_n_heads
      head_dim: $index_head_dim
      k_norm: {block: layer_norm, eps: 1e-6}
      rope: {layout: half}

weights:
  safetensors:
    layer:
      mixer:
        latent_attention:
          index_q: indexer.wq_b
          index_k: indexer.wk
          index_k_norm: indexer.k_norm
          index_weights: indexer.weights_proj
