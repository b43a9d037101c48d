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

weights:
  gguf:
    architecture: olmo2
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
      not $attention_bias: llama.cpp has no bias on attention's output
    own_head: true
    names: {layer: {mixer: {permuted: $remove}}}
