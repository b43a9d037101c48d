# Jais 2: LayerNorm, biases, and an ungated MLP with squared ReLU.
spec_version: 1
model_type: jais2
architectures: [Jais2ForCausalLM]
extends: [llama, parts/layer_norm_mlp]

config:
  defaults: {hidden_act: relu2, attention_bias: true, mlp_bias: true, max_position_embeddings: 8192}

weights:
  gguf:
    architecture: jais2
    vectors: $remove
    cautions:
      $attention_bias and $mlp_bias: llama.cpp needs the biases
    names: {layer: {mixer: {permuted: $remove}}}
