# SigLIP's tower, without its pooling head: images of one size, a learned position for each patch, and LayerNorm.
spec_version: 1
extends: base

vision:
  config:
    defaults: {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12,
               num_channels: 3, image_size: 224, patch_size: 16, hidden_act: gelu_pytorch_tanh, layer_norm_eps: 1e-6,
               swapped_mlp: false}
    derived:
      side: $image_size // $patch_size

  norm: {block: layer_norm, eps: $layer_norm_eps}
  patches: {size: $patch_size, channels: $num_channels, bias: true, positions: {rows: $side * $side}}

  layer:
    mixer: {norm: before, block: attention, sees: all, heads: $num_attention_heads, bias: true}
    ffn: {norm: before, block: mlp, width: $intermediate_size, activation: $hidden_act, bias: true}

  weights:
    safetensors:
      prefix: [vision_tower.vision_model, vision_tower, model.vision_tower.vision_model, model.vision_tower]
      patches: {name: embeddings.patch_embedding, shape: [$hidden_size, $num_channels, $patch_size, $patch_size]}
      positions: embeddings.position_embedding
      final_norm: post_layernorm
      layer:
        prefix: encoder.layers.{layer}
        mixer: {norm: layer_norm1, q: self_attn.q_proj, k: self_attn.k_proj, v: self_attn.v_proj,
                out: self_attn.out_proj}
        ffn: {norm: layer_norm2, up: mlp.fc1, down: mlp.fc2}
      projector: {prefix: [/multi_modal_projector, /model.multi_modal_projector]}
      skip: ["*.head.*", "*.position_ids"]
    gguf:
      config:
        image_size: $vision.image_size
        layer_norm_eps: $vision.attention.layer_norm_epsilon
        # Early files have the two matrices of the MLP under each other's names.
        swapped_mlp: $shapes['v.blk.0.ffn_up.weight'][0] != $vision.feed_forward_length
      names:
        layer:
          ffn: {up: ffn_down if $swapped_mlp else ffn_up, down: ffn_up if $swapped_mlp else ffn_down}

  fuzz:
    always: [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, patch_size, image_size,
             outer.image_token_id, outer.mm_tokens_per_image]
    values:
      image_size: [2 * $patch_size, 4 * $patch_size, 6 * $patch_size, 3 * $patch_size + 1]
      num_channels: [3, 1]
      hidden_act: [gelu, quick_gelu, gelu_pytorch_tanh]
      layer_norm_eps: [0.01, 0.03]
