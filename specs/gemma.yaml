# Gemma 1 and CodeGemma: llama with gains of 1 + w, GELU and a scaled embedding.
spec_version: 1
model_type: gemma
architectures: [GemmaForCausalLM]
extends: parts/decoder

config:
  defaults: {num_key_value_heads: 16, head_dim: 256, hidden_act: gelu_pytorch_tanh, tie_word_embeddings: true,
             max_position_embeddings: 8192}
  derived:  # the first configs say gelu, and mean its approximation
    hidden_act: gelu_pytorch_tanh if $hidden_act == gelu else $hidden_act
  fixed: {use_bidirectional_attention: false}

norm: {zero_centered: true}

embedding: {scale: sqrt($hidden_size)}

layer:
  ffn: {bias: false}

weights:
  gguf:
    architecture: gemma
    config: {tie_word_embeddings: true}
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
    names:
      stored_as: {final_norm: one_plus}
      layer:
        mixer: {permuted: $remove, stored_as: {norm: one_plus}}
        ffn: {stored_as: {norm: one_plus}}
