# Arcee AFM: llama with an ungated MLP and a squared ReLU.
spec_version: 1
model_type: arcee
architectures: [ArceeForCausalLM]
extends: llama

config:
  defaults: {hidden_act: relu2, rms_norm_eps: 1e-5, max_position_embeddings: 4096}

layer:
  ffn: {block: mlp, width: $intermediate_size, activation: $hidden_act, bias: $mlp_bias}

weights:
  gguf:
    architecture: arcee
    cautions:
      not ($attention_bias or $mlp_bias): llama.cpp has no biases here
