# HyperCLOVA X: granite's multipliers, and a norm after each branch as well.
spec_version: 1
model_type: hyperclovax
architectures: [HyperCLOVAXForCausalLM]
extends: granite

config:
  defaults: {attention_multiplier: null, use_post_norm: true}

layer:
  mixer: {norm: {before: true, after: $use_post_norm}}
  ffn: {norm: {before: true, after: $use_post_norm}}

head: {scale: $logits_scaling}

weights:
  safetensors:
    layer:
      mixer: {post_norm: post_norm1}
      ffn: {post_norm: post_norm2}
