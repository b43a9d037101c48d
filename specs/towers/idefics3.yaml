# Idefics3 and SmolVLM: SigLIP on each square piece of an image, and one projection of each cell's patches.
spec_version: 1
extends: siglip

vision:
  config:
    defaults: {hidden_size: 1152, num_attention_heads: 16, patch_size: 32, outer.scale_factor: 2,
               outer.image_token_id: 128257}

  patches: {pixels: pieces, positions: {lookup: nearest}, merge: $outer.scale_factor}
  prompt: {processor: Idefics3Processor}

  weights:
    safetensors:
      prefix: model.vision_model
      projector: {prefix: /model.connector, out: modality_projection.proj}
    gguf:
      when: $projector_type == idefics3
      config:
        outer.scale_factor: $vision.projector.scale_factor
        _tokens: $vision.image_size // $vision.patch_size // $vision.projector.scale_factor
        placeholder: <image>
        processor: {image_seq_len: $config._tokens * $config._tokens}
        image_processor:
          image_processor_type: Idefics3ImageProcessor
          size: {longest_edge: $vision.preproc_image_size or 4 * $vision.image_size}
          max_image_size: {longest_edge: $vision.image_size}
      names:
        projector: {out: model.fc}

  fuzz:
    values:
      outer.scale_factor: [2, 1, 3]
