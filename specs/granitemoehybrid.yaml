# Granite 4: Mamba-2 or attention in each layer, then an MLP that may have experts beside it.
spec_version: 1
model_type: granitemoehybrid
architectures: [GraniteMoeHybridForCausalLM]
extends: [granitemoeshared, parts/state_space, parts/gguf_hybrid, parts/gguf_state_space]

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
  gguf:
    architecture: [granitehybrid, granite, granitemoe]  # the converter takes the last two if every layer attends
    when: $logit_scale and $ssm.state_size
    config:
      layer_types: full_attention if $config._kv_heads[$layer] else linear_attention
      position_embedding_type: nope if $rope.scaling.finetuned == false else rope
      num_local_experts: $expert_count or 0
      num_experts_per_tok: $expert_used_count or 0
      shared_intermediate_size: $expert_shared_feed_forward_length or (0 if $expert_count else $feed_forward_length)
    fixed: {rope.scaling.finetuned: $remove, expert_used_count: $remove}
    metadata:
      rope.scaling.finetuned: $position_embedding_type == rope
      feed_forward_length: $intermediate_size if $num_local_experts else $shared_intermediate_size
      expert_used_count: $num_experts_per_tok if $num_local_experts else 0
    cautions:
      $scan_width == 2 * $hidden_size: llama.cpp needs a state space of twice the hidden size
  mlx:
    layer:
      ffn: {gated_mlp: {prefix: mlp, gate+up: $remove, gate: gate_proj, up: up_proj, down: down_proj}}

fuzz:
  values:
    layer_types: [linear_attention, full_attention, mamba, attention]
    position_embedding_type: [rope, nope]
  always: [layer_types, position_embedding_type]  # or few models would rotate
  assume:
    $attention_multiplier != null: transformers declares that it may be null, and then cannot run
