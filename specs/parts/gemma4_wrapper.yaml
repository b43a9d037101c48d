# Where Gemma 4 keeps its text model, and what lies around it.
spec_version: 1

config:
  section: text_config
  defaults: {outer.tie_word_embeddings: true}

head: {tied: $outer.tie_word_embeddings}

weights:
  safetensors:
    prefix: model.language_model
    skip: [model.vision_*, model.audio_*, model.embed_vision.*, model.embed_audio.*,
           "'*.self_attn.[kv]_*' if $num_kv_shared_layers else null"]

fuzz:
  values:  # transformers reads these tokens as padding
    outer.image_token_id: [1000]
    outer.video_token_id: [1001]
    outer.audio_token_id: [1002]
    pad_token_id: [0, 1]
