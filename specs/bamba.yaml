# Bamba: Mamba-2 layers, with attention in the few that the config lists.
spec_version: 1
model_type: bamba
architectures: [BambaForCausalLM]
extends: [parts/decoder, parts/state_space, parts/gguf_hybrid, parts/gguf_state_space]

config:
  defaults: {num_key_value_heads: 8, rms_norm_eps: 1e-5, max_position_embeddings: 262144}
  if_null: {attn_layer_indices: []}
  derived: {recurrent: $layer not in $attn_layer_indices, partial_rotary_factor: 0.5}

layer:
  mixer: {rope: {partial: true}}

training: {z_loss: z_loss_coefficient}

weights:
  safetensors:
    final_norm: final_layernorm
    layer:
      ffn: {norm: pre_ff_layernorm, gate: feed_forward.gate_proj, up: feed_forward.up_proj,
            down: feed_forward.down_proj}
  gguf:
    architecture: granitehybrid
    when: not $logit_scale
    config:
      _attends: $config._kv_heads[$layer] > 0
      attn_layer_indices: positions($config._attends, true)
    fixed:
      rope.dimension_count: [$config.head_dim // 2, $config.head_dim]  # half of a head rotates, whichever it says
      rope.scaling.finetuned: true  # here it says whether anything rotates
    derived: {rotary_width: $head_dim // 2}
    cautions:
      not $attn_layer_indices: llama.cpp rotates other channels than this model does, so its results will differ
      $scan_width == 2 * $hidden_size: llama.cpp needs a state space of twice the hidden size
