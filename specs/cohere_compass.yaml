# Cohere Compass: each kind of layer has rotary settings of its own, or null for no positions.
# The first type wraps the text model with a vision tower; the second is the text model alone.
spec_version: 1
model_type: [cohere_compass, cohere_compass_text]
architectures: [CohereCompassForConditionalGeneration, CohereCompassForCausalLM]
extends: [cohere, parts/windows]

config:
  section: text_config
  required: [intermediate_size, num_attention_heads, rope_parameters.full_attention,
             rope_parameters.sliding_attention]
  defaults: {logit_scale: $remove, rope_theta: $remove}
  if_null: {logit_scale: 1.0, outer.tie_word_embeddings: $tie_word_embeddings}
  per_layer: {layer_types: full_attention}
  rope_by_kind: {full_attention: {}, sliding_attention: {}}
  derived:
    slides: $layer_types[$layer] == sliding_attention

layer:
  mixer:
    qk_norm: $remove
    rope: {layout: half, settings: "$rope_parameters[$layer_types[$layer]]"}
    match: $rope_parameters.sliding_attention if $slides else $rope_parameters.full_attention
    cases: {false: {rope: null}}

head: {tied: $outer.tie_word_embeddings}

weights:
  safetensors:
    prefix: [model.language_model, model]
    skip: [model.visual.*]

fuzz:
  values:
    sliding_window: [4, 2, 7, 16, 17]  # transformers fails on null
    rope_parameters:
      - {full_attention: null, sliding_attention: {rope_type: default, rope_theta: 100.0}}
      - full_attention: {rope_type: default, rope_theta: 50.0, mrope_section: [2, 1, 1]}
        sliding_attention: {rope_type: linear, rope_theta: 10000.0, factor: 2.0}
      - {full_attention: {rope_type: yarn, rope_theta: 100.0, factor: 4.0}, sliding_attention: null}
