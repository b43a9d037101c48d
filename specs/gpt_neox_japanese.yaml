# ABEJA's GPT-NeoX-Japanese: the only projection with a bias is that out of the last layer's attention.
spec_version: 1
model_type: gpt_neox_japanese
architectures: [GPTNeoXJapaneseForCausalLM]
extends: [gpt_neox, parts/partial_rope]

config:
  required: [num_attention_heads]
  defaults: {intermediate_multiple_size: 4, rotary_pct: 1.0, tie_word_embeddings: true}
  if_null: {head_dim: $hidden_size // $num_attention_heads}

layer:
  mixer: {bias: false, out_bias: $layer == $num_hidden_layers - 1}
  ffn: {parallel: false, width: int($intermediate_multiple_size * $hidden_size), bias: false}

training: {dropout: {hidden_dropout: branches}}

weights:
  safetensors:
    prefix: [gpt_neox_japanese, ""]
    layer:
      mixer: {out: {name: attention.dense, bias: attention.dense_bias}}
