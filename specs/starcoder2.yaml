# StarCoder2: LayerNorm, an ungated MLP, and one sliding window for every layer.
spec_version: 1
model_type: starcoder2
architectures: [Starcoder2ForCausalLM]
extends: [parts/decoder, parts/layer_norm_mlp]

config:
  defaults: {num_key_value_heads: 2, hidden_act: gelu_pytorch_tanh, norm_epsilon: 1e-5, use_bias: true,
             sliding_window: null, max_position_embeddings: 4096, tie_word_embeddings: true}

norm: {eps: $norm_epsilon}

layer:
  mixer: {bias: $use_bias, window: $sliding_window}
  ffn: {bias: $use_bias}

weights:
  safetensors:
    layer:
      ffn: {up: mlp.c_fc, down: mlp.c_proj}
  gguf:
    architecture: starcoder2
    config: {norm_epsilon: $attention.layer_norm_epsilon, use_bias: $config.attention_bias}
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
      $use_bias: llama.cpp needs the biases
    names: {layer: {mixer: {permuted: $remove}}}
