# Granite MoE with an expert that every token shares.
spec_version: 1
model_type: granitemoeshared
architectures: [GraniteMoeSharedForCausalLM]
extends: granitemoe

config:
  defaults: {shared_intermediate_size: 0}

layer:
  ffn:
    shared:
      match: $shared_intermediate_size
      cases: {true: {width: $shared_intermediate_size}}

weights:
  safetensors:
    layer:
      ffn:
        shared: {prefix: shared_mlp, gate+up: input_linear, down: output_linear}
