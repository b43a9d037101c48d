# StarCoder and SantaCoder: GPT-2 with one key head, and matrices that are stored the usual way.
spec_version: 1
model_type: gpt_bigcode
architectures: [GPTBigCodeForCausalLM]
extends: gpt2

config:
  defaults: {activation_function: gelu_pytorch_tanh, multi_query: true}

layer:
  mixer: {kv_heads: 1 if $multi_query else null, scores: {factor: $remove}}

weights:
  safetensors:
    layer:
      mixer: {q+k+v: {transpose: $remove, ungroup: kv_heads}, out: attn.c_proj}
      ffn: {up: mlp.c_fc, down: mlp.c_proj}
  gguf:
    architecture: starcoder
    config: {multi_query: $config.num_key_value_heads == 1}
    metadata: {attention.head_count_kv: 1 if $multi_query else $num_attention_heads}
