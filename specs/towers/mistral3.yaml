# Mistral Small 3 and Ministral 3: Pixtral's tower, which takes images of any size by two-dimensional rotary positions.
spec_version: 1
extends: base

vision:
  config:
    defaults: {hidden_size: 1024, intermediate_size: 4096, num_hidden_layers: 24, num_attention_heads: 16,
               num_channels: 3, patch_size: 16, hidden_act: gelu, outer.image_token_id: 10, outer.spatial_merge_size: 2,
               outer.vision_feature_layer: -1, outer.projector_hidden_act: gelu, outer.multimodal_projector_bias: false}
    derived:
      cell: $outer.spatial_merge_size * $outer.spatial_merge_size
    constraints:
      $rope_parameters.rope_type in [default, axial]: a tower's rotary positions are not scaled

  norm: {block: rms_norm, eps: 1e-5}
  patches:
    {size: $patch_size, pixels: sized_images, channels: $num_channels, norm: true, merge: $outer.spatial_merge_size}

  layer:
    mixer:
      norm: before
      block: attention
      sees: all
      heads: $num_attention_heads
      rope: {settings: {rope_theta: $rope_parameters.rope_theta}, grid: {frequencies: alternating}}
    ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

  reads: $outer.vision_feature_layer
  projector:
    norm: {eps: $text.rms_norm_eps}
    reduce: true
    inner: {width: $text.hidden_size, activation: $outer.projector_hidden_act}
    bias: $outer.multimodal_projector_bias
  prompt: {processor: PixtralProcessor}

  weights:
    safetensors:
      prefix: [vision_tower, model.vision_tower]
      patches: {name: patch_conv, shape: [$hidden_size, $num_channels, $patch_size, $patch_size]}
      patch_norm: ln_pre
      layer:
        prefix: transformer.layers.{layer}
        mixer:
          {norm: attention_norm, q: attention.q_proj, k: attention.k_proj, v: attention.v_proj, out: attention.o_proj}
        ffn: {norm: ffn_norm, gate: feed_forward.gate_proj, up: feed_forward.up_proj, down: feed_forward.down_proj}
      projector:
        prefix: [/multi_modal_projector, /model.multi_modal_projector]
        norm: norm
        reduce: patch_merger.merging_layer
        up: linear_1
        out: linear_2
        permuted: &by_channel {reduce: {swap: [$cell, $hidden_size], columns: true}}
    gguf:
      when: $projector_type == pixtral and $vision.spatial_merge_size
      config:
        hidden_act: silu if $use_silu else gelu
        outer.spatial_merge_size: $vision.spatial_merge_size
        outer.multimodal_projector_bias: $shapes['mm.1.bias'] != null
        placeholder: "[IMG]"
        processor: {patch_size: $vision.patch_size, spatial_merge_size: $vision.spatial_merge_size}
        image_processor:
          image_processor_type: PixtralImageProcessor
          size: {longest_edge: $vision.image_size}
          patch_size: $vision.patch_size
      names:
        layer:
          mixer:
            permuted: {q | k: {swap: [2, $hidden_size // $num_attention_heads // 2]}}
        projector: {norm: input_norm, reduce: patch_merger, up: "1", out: "2", permuted: *by_channel}
        skip: [v.token_embd.img_break]  # a copy of the text model's

  fuzz:
    values:
      hidden_act: [gelu, silu]
      rope_theta: [10000.0, 30.0]
      outer.spatial_merge_size: [2, 1, 3]
      outer.vision_feature_layer: [-1, -2, 1]
      outer.projector_hidden_act: [gelu, silu]
      outer.multimodal_projector_bias: [false, true]
