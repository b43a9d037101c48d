# The decoder of GPT-2's time: LayerNorm, full attention and an ungated MLP, with biases and a tied head.
spec_version: 1
extends: gguf

config:
  required: [num_attention_heads]
  defaults: {activation_function: gelu_new, layer_norm_epsilon: 1e-5, tie_word_embeddings: true}

norm: {block: layer_norm, eps: $layer_norm_epsilon}

layer:
  mixer: {norm: before, block: attention, heads: $num_attention_heads, bias: true}
  ffn: {norm: before, block: mlp, width: 4 * $hidden_size, activation: $activation_function, bias: true}

weights:
  safetensors:
    prefix: [transformer, ""]
    embedding: wte
    final_norm: ln_f
    head: /lm_head
    layer:
      prefix: h.{layer}
      mixer: {norm: ln_1}
      ffn: {norm: ln_2}
  gguf:  # used only by a spec that names its GGUF architecture
    config: {layer_norm_epsilon: $attention.layer_norm_epsilon}
    names:
      layer:
        mixer: {q: $remove, k: $remove, v: $remove}
