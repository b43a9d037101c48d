# Granite 4: Mamba-2 or attention in each layer, then an MLP that may have experts beside it.
spec_version: 1
model_type: granitemoehybrid
architectures: [GraniteMoeHybridForCausalLM]
extends: [granitemoeshared, parts/state_space]

config:
  defaults: {position_embedding_type: null, shared_intermediate_size: 1024}
  aliases: {layer_types: layers_block_type}
  per_layer: {layer_types: linear_attention}
  derived:
    recurrent:
      match: $layer_types[$layer]
      cases: {linear_attention | mamba: true, full_attention | attention: false}

layer:
  mixer:
    rope: {match: $position_embedding_type == rope, cases: {false: null}}
  ffn:
    match: $num_local_experts == 0
    cases:
      true: {block: gated_mlp, width: $shared_intermediate_size, activation: $hidden_act}

weights:
  safetensors:
    layer:
      ffn:
        gated_mlp: {prefix: shared_mlp, gate+up: input_linear, down: output_linear}

fuzz:
  values:
    layer_types: [linear_attention, full_attention, mamba, attention]
    position_embedding_type: [rope, nope]
  always: [layer_types, position_embedding_type]  # or few models would rotate
  assume:
    $attention_multiplier != null: transformers declares that it may be null, and then cannot run
