# Gemma 3: SigLIP, and the mean of each cell. In the text model, the tokens of an image all see each other.
spec_version: 1
extends: siglip

vision:
  config:
    defaults: {outer.mm_tokens_per_image: 256, outer.image_token_id: 262144}

  patches: {merge: $side // int(sqrt($outer.mm_tokens_per_image))}
  projector: {merge: mean, merged_norm: {block: rms_norm, zero_centered: true}}
  prompt: {processor: Gemma3Processor, both_ways: all_layers}

  weights:
    safetensors:
      projector: {merged_norm: mm_soft_emb_norm, out: {name: mm_input_projection_weight, transpose: true}}
    gguf:
      when: $projector_type == gemma3
      config:
        _tokens: $vision.image_size // $vision.patch_size // ($vision.projector.scale_factor or 4)
        outer.mm_tokens_per_image: $config._tokens * $config._tokens
        placeholder: <image_soft_token>
        special_tokens: {boi_token: <start_of_image>, eoi_token: <end_of_image>, image_token: <image_soft_token>}
        processor: {image_seq_length: $config._tokens * $config._tokens}
        image_processor:
          image_processor_type: Gemma3ImageProcessor
          size: {height: $vision.image_size, width: $vision.image_size}
      names:
        projector:
          merged_norm: soft_emb_norm
          out: {name: input_projection, transpose: true}
          stored_as: {merged_norm: one_plus}

  fuzz:
    values:
      image_size: [6 * $patch_size, 12 * $patch_size, 6 * $patch_size + 1]
      outer.mm_tokens_per_image: [4, 9, 36, 1]
