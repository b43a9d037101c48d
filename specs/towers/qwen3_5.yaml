# Qwen3.5's tower: a table of learned positions is stretched over each image. In the text model, the axes take turns.
spec_version: 1
extends: qwen

vision:
  config:
    defaults: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, patch_size: 16,
               hidden_act: gelu_pytorch_tanh, num_position_embeddings: 2304, outer.image_token_id: 248056}

  norm: {block: layer_norm, eps: 1e-6}
  patches: {bias: true, positions: {rows: $num_position_embeddings, lookup: bilinear}}

  prompt:
    processor: Qwen3VLProcessor
    rotary_axes: {sections: "$sections or [11, 11, 10]", interleaved: true}

  weights:
    safetensors:
      positions: pos_embed
      layer:
        ffn: {up: mlp.linear_fc1, down: mlp.linear_fc2}
      projector: {norm: merger.norm, up: merger.linear_fc1, out: merger.linear_fc2}
    gguf:
      config:
        num_position_embeddings: $shapes['v.position_embd.weight'][0]
        image_processor: {size: {shortest_edge: 65536, longest_edge: 16777216}}  # in pixels

  fuzz:
    always: [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, patch_size, out_hidden_size,
             num_position_embeddings, deepstack_visual_indexes, outer.image_token_id]
    values:
      num_position_embeddings: [16, 9, 49, 1]
