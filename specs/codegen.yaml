# CodeGen: GPT-J with its queries, values and keys stored together, as four devices held them.
spec_version: 1
model_type: codegen
architectures: [CodeGenForCausalLM]
extends: gptj

config:
  constraints:
    $num_attention_heads % 4 == 0: the heads must fall into four groups

weights:
  safetensors:
    layer:
      mixer: {q+v+k: {name: attn.qkv_proj, ungroup: 4}}
    skip: ["*.attn.causal_mask", "*.attn.bias", "*.attn.masked_bias"]

fuzz:
  values: {num_attention_heads: [4, 8, 12]}
