# Mistral: llama with one sliding window for every layer.
spec_version: 1
model_type: mistral
architectures: [MistralForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 8, sliding_window: 4096, max_position_embeddings: 131072}
  constraints: $remove

layer:
  mixer: {bias: false, window: $sliding_window}
  ffn: {bias: false}
