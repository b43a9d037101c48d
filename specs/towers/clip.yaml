# CLIP's tower: SigLIP's, with a class token and a norm before the layers.
spec_version: 1
extends: siglip

vision:
  config:
    defaults: {patch_size: 32, hidden_act: quick_gelu, layer_norm_eps: 1e-5}

  patches: {bias: false, class_token: true, positions: {rows: $side * $side + 1}, norm: true}

  weights:
    safetensors: {class_token: embeddings.class_embedding, patch_norm: pre_layrnorm}

  fuzz:
    values:
      image_size: [2 * $patch_size, 5 * $patch_size, 3 * $patch_size + 1]
