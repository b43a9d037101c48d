# OLMo 2: norms after the branches, and on the queries and keys of all heads together.
spec_version: 1
model_type: olmo2
architectures: [Olmo2ForCausalLM]
extends: [parts/decoder, parts/post_norms, parts/qk_norm]

config:
  defaults: {rms_norm_eps: 1e-5}

layer:
  mixer: {qk_norm: all_heads}
  ffn: {bias: false}
