# CTRL: sinusoidal positions on a scaled embedding.
spec_version: 1
model_type: ctrl
architectures: [CTRLLMHeadModel]
extends: [parts/plain_decoder, parts/short_keys]

config:
  defaults: {dff: 8192, layer_norm_epsilon: 1e-6, max_position_embeddings: 256}

norm: {eps: 1e-6}
embedding: {scale: sqrt($hidden_size), sinusoidal_positions: true}

layer:
  ffn: {width: $dff, activation: relu}

final_norm: {eps: $layer_norm_epsilon}
head: {bias: true}

weights:
  safetensors:
    embedding: w
    final_norm: layernorm
    layer:
      mixer: {norm: layernorm1, q: multi_head_attention.Wq, k: multi_head_attention.Wk,
              v: multi_head_attention.Wv, out: multi_head_attention.dense}
      ffn: {norm: layernorm2, up: ffn.0, down: ffn.2}
