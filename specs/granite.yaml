# Granite 3: llama with fixed multipliers on the embedding, the scores, the branches and the logits.
spec_version: 1
model_type: granite
architectures: [GraniteForCausalLM]
extends: [parts/decoder, parts/gguf_rope_table]

config:
  defaults: {embedding_multiplier: 1.0, attention_multiplier: 1.0, residual_multiplier: 1.0,
             logits_scaling: 1.0}

embedding: {scale: $embedding_multiplier}

layer:
  mixer: {branch_scale: $residual_multiplier, scores: {scale: $attention_multiplier}}
  ffn: {branch_scale: $residual_multiplier}

head: {scale: 1 / $logits_scaling}

weights:
  gguf:
    architecture: granite
    config:
      embedding_multiplier: $embedding_scale or 1.0
      attention_multiplier: $attention.scale or $config.head_dim ** -0.5
      residual_multiplier: $residual_scale or 1.0
      logits_scaling: $logit_scale or 1.0
    fixed: {rope.scaling.finetuned: true}  # here, false means no rotary positions
    inert: {deepstack_mapping: for images only}
