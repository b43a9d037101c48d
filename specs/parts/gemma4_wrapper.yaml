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
  values: {pad_token_id: [0, 1]}  # transformers puts it in place of other modalities' tokens, and fails on null
