# Qwen3-VL: Qwen3.5's tower, of which some inner layers also add to the first layers of the text model (DeepStack).
spec_version: 1
extends: qwen3_5

vision:
  config:
    defaults: {deepstack_visual_indexes: [8, 16, 24], outer.image_token_id: 151655}

  added: {layers: $deepstack_visual_indexes, merged_norm: true, inner: {width: $merged, activation: gelu}, bias: true}

  prompt:
    rotary_axes: {sections: "$sections or [24, 20, 20]"}

  weights:
    safetensors:
      added: {prefix: "deepstack_merger_list.{layer}", merged_norm: norm, up: linear_fc1, out: linear_fc2}
    gguf:  # Qwen3.5's files too, which list no such layer
      when: $projector_type == qwen3vl_merger
      config:
        deepstack_visual_indexes: positions($vision.is_deepstack_layers or [], true)
      names:
        added:
          layer_number: $deepstack_visual_indexes[$layer]
          prefix: deepstack.{layer}
          merged_norm: norm
          up: fc1
          out: fc2

  fuzz:
    values:
      deepstack_visual_indexes: [[0], [], [0, 1], [2, 0], [0, 1, 2]]
