# Llama 1 to 3, SmolLM 1 and 2, and the many models that share their layout.
spec_version: 1
model_type: llama
architectures: [LlamaForCausalLM]
extends: [parts/decoder, parts/gguf_rope_table]

config:
  constraints:
    $hidden_size % $num_attention_heads == 0: the heads must divide the hidden size

weights:
  gguf: {architecture: [llama, mistral3]}
