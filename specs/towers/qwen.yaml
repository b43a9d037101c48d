# What Qwen's towers share: images of any size, two-dimensional rotary positions, and an MLP on each cell.
spec_version: 1
extends: base

vision:
  config:
    defaults: {num_attention_heads: 16, in_channels: 3, spatial_merge_size: 2, temporal_patch_size: 2,
               outer.image_token_id: 151655, outer.mrope_section: null}
    aliases: {num_hidden_layers: depth, num_attention_heads: num_heads}
    derived:
      merged: $hidden_size * $spatial_merge_size * $spatial_merge_size
      sections: $text.rope_parameters.mrope_section or $outer.mrope_section
    constraints:
      $rope_parameters.rope_type in [default, axial]: a tower's rotary positions are not scaled
      $text.rope_parameters.rope_type != longrope: longrope is not implemented for positions on several axes

  patches:
    {size: $patch_size, pixels: cells, channels: $in_channels, frames: $temporal_patch_size, merge: $spatial_merge_size}

  layer:
    mixer:
      norm: before
      block: attention
      sees: all
      heads: $num_attention_heads
      bias: true
      rope: {settings: {rope_theta: $rope_parameters.rope_theta}, grid: true}
    ffn: {norm: before, block: mlp, width: $intermediate_size, activation: $hidden_act, bias: true}

  final_norm: false
  projector: {norm: true, inner: {width: $merged, activation: gelu}, bias: true}

  weights:
    safetensors:
      prefix: [model.visual, visual]
      patches:
        name: patch_embed.proj
        shape: &patch [$hidden_size, $in_channels, $temporal_patch_size, $patch_size, $patch_size]
      layer:
        prefix: blocks.{layer}
        mixer: {norm: norm1, q+k+v: attn.qkv, out: attn.proj}
        ffn: {norm: norm2}
    gguf:
      config:
        spatial_merge_size: $vision.spatial_merge_size or 2
        _sections: $text.rope.dimension_sections
        outer.mrope_section: ["$config._sections[0]", "$config._sections[1]", "$config._sections[2]"]
        placeholder: <|image_pad|>
        image_processor:
          image_processor_type: Qwen2VLImageProcessor
          patch_size: $vision.patch_size
          merge_size: $config.spatial_merge_size
      names:
        patches: {shape: *patch}
        layer: {mixer: {q+k+v: attn_qkv}}
        projector: {norm: /v.post_ln, up: "0", out: "2"}

  fuzz:
    always: [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, patch_size, out_hidden_size,
             deepstack_visual_indexes, outer.image_token_id]
    values:
      out_hidden_size: [$text.hidden_size]
      hidden_act: [gelu, silu, gelu_pytorch_tanh]
      in_channels: [3, 1]
      spatial_merge_size: [2, 1, 3]
      temporal_patch_size: [2, 1]
      rope_parameters: [null, {rope_type: axial, rope_theta: 30.0}]
