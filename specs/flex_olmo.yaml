# FlexOlmo: olmoe with each norm after its branch.
spec_version: 1
model_type: flex_olmo
architectures: [FlexOlmoForCausalLM]
extends: [olmoe, parts/post_norms]

config:
  defaults: {rms_norm_eps: 1e-6, rope_theta: 500000.0, num_experts: 7, num_experts_per_tok: 5}
  constraints: $remove

layer:
  mixer: {clip: $remove}

fuzz: $remove
