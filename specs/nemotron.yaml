# Nemotron-3, Nemotron-4 and Minitron: LayerNorm with a gain of 1 + w, squared ReLU, and partial rotation.
spec_version: 1
model_type: nemotron
architectures: [NemotronForCausalLM]
extends: [parts/decoder, parts/layer_norm_mlp, parts/gguf_partial_rope]

config:
  defaults: {hidden_act: relu2, norm_eps: 1e-5, partial_rotary_factor: 0.5, max_position_embeddings: 4096}

norm: {eps: $norm_eps, zero_centered: true}

layer:
  mixer: {rope: {partial: true}}

weights:
  gguf:
    architecture: nemotron
    config: {norm_eps: $attention.layer_norm_epsilon}
    own_head: true
    names:
      stored_as: {final_norm: one_plus}
      layer:
        mixer: {permuted: $remove, stored_as: {norm: one_plus}}
        ffn: {stored_as: {norm: one_plus}}

fuzz:  # transformers has no value for this when it is null or left out
  always: [num_key_value_heads]
  values: {num_key_value_heads: [1, 2, 3, 4, 6]}
