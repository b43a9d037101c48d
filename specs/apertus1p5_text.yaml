# The text model of Apertus 1.5, which reads image and sound tokens but has logits only for text.
spec_version: 1
model_type: apertus1p5_text
architectures: [Apertus1p5TextForCausalLM]
extends: apertus

config:
  defaults: {output_vocab_size: null}

head:  # a tied head keeps every row, as in transformers
  rows: null if $tie_word_embeddings else $output_vocab_size

weights:
  safetensors:
    prefix: [model, model.language_model]
    skip: [model.vision_tokenizer.*, model.audio_tokenizer.*]
