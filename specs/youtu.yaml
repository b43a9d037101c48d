# Youtu-LLM: llama with latent attention.
spec_version: 1
model_type: youtu
architectures: [YoutuForCausalLM]
extends: [parts/decoder, parts/latent_attention, parts/gguf_latent_attention]

config:
  defaults: {max_position_embeddings: 131072, tie_word_embeddings: true}

layer:
  ffn: {bias: false}

weights:
  gguf:
    architecture: deepseek2
    when: not $expert_count
    metadata:  # llama.cpp needs these even with no experts
      leading_dense_block_count: $num_hidden_layers
      expert_feed_forward_length: $intermediate_size
      expert_shared_count: 0
