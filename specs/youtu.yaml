# Youtu-LLM: llama with latent attention.
spec_version: 1
model_type: youtu
architectures: [YoutuForCausalLM]
extends: [llama, parts/latent_attention]

config:
  defaults: {max_position_embeddings: 131072, tie_word_embeddings: true}
  constraints: $remove

layer:
  ffn: {bias: false}
