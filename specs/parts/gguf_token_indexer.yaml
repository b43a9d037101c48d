# parts/gguf_latent_attention, with an indexer that picks the tokens to see.
spec_version: 1
extends: gguf_latent_attention

weights:
  gguf:
    config:
      index_n_heads: $attention.indexer.head_count
      index_head_dim: $attention.indexer.key_length
      index_topk: $attention.indexer.top_k
    names:
      layer:
        mixer:
          latent_attention: {index_q: indexer.attn_q_b, index_k: indexer.attn_k, index_k_norm: indexer.k_norm,
                             index_weights: indexer.proj}
