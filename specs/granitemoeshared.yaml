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
  gguf:
    architecture: granitemoe
    when: $expert_shared_feed_forward_length and not $ssm.state_size
    config: {shared_intermediate_size: $expert_shared_feed_forward_length or 0}
    metadata: {expert_shared_feed_forward_length: $shared_intermediate_size or null}
