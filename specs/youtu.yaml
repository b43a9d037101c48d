# Youtu-LLM: llama with latent attention.
spec_version: 1
model_type: youtu
architectures: [YoutuForCausalLM]
extends: [parts/decoder, parts/latent_attention]

config:
  defaults: {max_position_embeddings: 131072, tie_word_embeddings: true}

layer:
  ffn: {bias: false}
