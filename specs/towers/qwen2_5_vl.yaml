# Qwen2.5-VL: most layers see only a tile of the image. In the text model, each axis has one run of rotary pairs.
spec_version: 1
extends: qwen

vision:
  config:
    defaults: {hidden_size: 3584, intermediate_size: 3420, num_hidden_layers: 32, patch_size: 14, hidden_act: silu,
               window_size: 112, fullatt_block_indexes: [7, 15, 23, 31], full_every: null}
    derived:
      sees_all: ($layer + 1) % $full_every == 0 if $full_every else $layer in $fullatt_block_indexes

  norm: {block: rms_norm, eps: 1e-6}
  patches: {tile: $window_size // $spatial_merge_size // $patch_size}

  layer:
    mixer: {sees: all if $sees_all else tile}
    ffn: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act, bias: true}

  prompt:
    processor: Qwen2_5_VLProcessor
    rotary_axes: {sections: "$sections or [16, 24, 24]"}

  weights:
    safetensors:
      layer:
        ffn: {gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
      projector: {norm: merger.ln_q, up: merger.mlp.0, out: merger.mlp.2}
    gguf:
      when: $projector_type == 'qwen2.5vl_merger'
      config:
        full_every: $vision.n_wa_pattern
        window_size: $vision.window_size or 112
        image_processor: {size: {shortest_edge: 3136, longest_edge: 12845056}}  # in pixels

  fuzz:
    values:
      window_size: [6 * $patch_size, 3 * $patch_size, 4 * $patch_size + 1]
      fullatt_block_indexes: [[1], [0], [0, 2], []]
