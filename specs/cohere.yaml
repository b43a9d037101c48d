# Command R, Command R+ and Aya: attention beside the MLP on one LayerNorm, and scaled logits.
spec_version: 1
model_type: cohere
architectures: [CohereForCausalLM]
extends: [parts/decoder, parts/qk_norm]

config:
  defaults: {layer_norm_eps: 1e-5, logit_scale: 0.0625, use_qk_norm: false, rope_theta: 500000.0,
             max_position_embeddings: 8192, tie_word_embeddings: true}

norm: {block: layer_norm, eps: $layer_norm_eps, bias: false}

layer:
  mixer: {qk_norm: per_head_unshared if $use_qk_norm else null, rope: {layout: interleaved}}
  ffn: {norm: shared, parallel: true, bias: false}

head: {scale: $logit_scale}
