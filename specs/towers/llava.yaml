# LLaVA's projector, for towers/clip or towers/siglip: an MLP on the output of one or more inner layers.
spec_version: 1

vision:
  config:
    defaults: {outer.image_token_id: 32000, outer.vision_feature_layer: -2, outer.projector_hidden_act: gelu,
               outer.vision_feature_select_strategy: default, outer.multimodal_projector_bias: true}

  reads: $outer.vision_feature_layer
  projector:
    inner: {width: $text.hidden_size, activation: $outer.projector_hidden_act}
    bias: $outer.multimodal_projector_bias

  prompt:
    processor: LlavaProcessor
    drop_first:
      match: $outer.vision_feature_select_strategy
      cases: {default: true, full: false}

  weights:
    safetensors:
      projector: {up: linear_1, out: linear_2}
      skip: ["*.post_layernorm.*", "*.head.*", "*.position_ids"]
    gguf: $remove

  fuzz:
    values:
      outer.vision_feature_layer: [-1, -2, 0, 1, [-2, -1], [1, 0, 1]]
      outer.vision_feature_select_strategy: [default, full]
      outer.projector_hidden_act: [gelu, silu]
      outer.multimodal_projector_bias: [true, false]
