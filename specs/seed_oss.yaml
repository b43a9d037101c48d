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

weights:
  gguf:
    architecture: seed_oss
    config: {attention_bias: $config._qkv_bias, attention_out_bias: "$shapes['blk.0.attn_output.bias'] != null"}
    cautions:
      not ($attention_out_bias or $mlp_bias): llama.cpp has no such biases here
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {norm: post_attention_norm}
