# Seed-OSS: llama with a separate say over the bias of attention's output.
spec_version: 1
model_type: seed_oss
architectures: [SeedOssForCausalLM]
extends: parts/decoder

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, attention_bias: true, attention_out_bias: false,
             max_position_embeddings: 524288}

layer:
  mixer: {out_bias: $attention_out_bias}

chat: {thinking: ["<seed:think>", "</seed:think>"]}
