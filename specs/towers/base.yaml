# What all towers share: their section of the config, the image token, and the layout of llama.cpp's mmproj files.
spec_version: 1

vision:
  config:
    section: vision_config
    aliases: {outer.image_token_id: outer.image_token_index}

  prompt: {token: $outer.image_token_id}

  weights:
    gguf:
      architecture: clip
      when: false
      config:
        hidden_size: $vision.embedding_length
        intermediate_size: $vision.feed_forward_length
        num_hidden_layers: $vision.block_count
        num_attention_heads: $vision.attention.head_count
        patch_size: $vision.patch_size
        image_processor: {image_mean: $vision.image_mean, image_std: $vision.image_std}
      inert: [has_*_encoder, audio.*, text.*, use_gelu, use_silu, vision.projection_dim, vision.image_size,
              vision.attention.layer_norm_epsilon]
      names:
        prefix: v
        patches: {name: patch_embd, shape: [$hidden_size, 3, $patch_size, $patch_size]}
        positions: position_embd
        patch_norm: pre_ln
        final_norm: post_ln
        layer:
          prefix: blk.{layer}
          mixer: {norm: ln1, q: attn_q, k: attn_k, v: attn_v, out: attn_out}
          ffn: {norm: ln2, gate: ffn_gate, up: ffn_up, down: ffn_down}
        projector: {prefix: /mm}

  fuzz:
    always: [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, patch_size, outer.image_token_id]
    values:
      outer.image_token_id: [3, 11]
      num_hidden_layers: [2, 1, 3]
      num_attention_heads: [2, 1, 4]
      hidden_size: [16, 32, 80]
      intermediate_size: [22, 7, 45]
      patch_size: [2, 3, 5]
