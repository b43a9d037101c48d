# GGUF's architecture glm4moe, over parts/gguf. Three types are written as it, and glm4_moe reads their files.
spec_version: 1
extends: [gguf_expert_groups, gguf_partial_rope]

weights:
  gguf:
    config:
      attention_bias: $shapes['blk.0.attn_q*.bias'] != null
    cautions: $remove
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {norm: post_attention_norm}
