# GLM-4-0414 and GLM-Z1: glm with a norm after each branch as well.
spec_version: 1
model_type: glm4
architectures: [Glm4ForCausalLM]
extends: glm

layer:
  mixer: {norm: [before, after]}
  ffn: {norm: [before, after]}

weights:
  safetensors:
    layer:
      mixer: {post_norm: post_self_attn_layernorm}
      ffn: {post_norm: post_mlp_layernorm}
  gguf: {architecture: glm4, config: {max_position_embeddings: $context_length}}
