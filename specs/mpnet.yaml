# MPNet: RoBERTa's positions, and a learned score by distance that all layers share.
spec_version: 1
model_type: mpnet
architectures: [MPNetModel, MPNetForMaskedLM]
extends: parts/encoder

config:
  derived:
    max_position_embeddings: $max_position_embeddings - 2
  fixed: {relative_attention_num_buckets: 32}

embedding:
  learned_positions: {offset: 2, padding_token: 1}

layer:
  mixer:
    distance_buckets: {count: 32, max_distance: 128}

weights:
  safetensors:
    prefix: ["", mpnet]
    layer:
      mixer: {q: attn.q, k: attn.k, v: attn.v, out: attn.o, sum_norm: LayerNorm,
              distance_bias: [/encoder.relative_attention_bias, /mpnet.encoder.relative_attention_bias]}
