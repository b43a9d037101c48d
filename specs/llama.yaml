# Llama 1 to 3, SmolLM 1 and 2, and the many models that share their layout.
spec_version: 1
model_type: llama
architectures: [LlamaForCausalLM]
extends: [parts/gguf, parts/decoder]

config:
  constraints:
    $hidden_size % $num_attention_heads == 0: the heads must divide the hidden size

weights:
  gguf:
    architecture: llama
    config: {mlp_bias: "$shapes['blk.0.ffn_down.bias'] != null"}
    names:
      layer:
        mixer:
          permuted: {q | k: {swap: [2, $head_dim // 2]}}  # each rotary pair lies side by side
