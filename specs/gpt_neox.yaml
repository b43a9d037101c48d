# GPT-NeoX, Pythia and RedPajama: partial rotation, and mostly attention beside the MLP, each with its norm.
spec_version: 1
model_type: gpt_neox
architectures: [GPTNeoXForCausalLM]
extends: [parts/plain_decoder, parts/megatron_names, parts/gguf_partial_rope]

config:
  required: [num_attention_heads, intermediate_size]
  defaults: {hidden_act: gelu, layer_norm_eps: 1e-5, attention_bias: true, use_parallel_residual: true,
             rotary_emb_base: 10000, rotary_pct: 0.25, tie_word_embeddings: false}
  derived: {rope_theta: $rotary_emb_base, partial_rotary_factor: $rotary_pct}
  fixed: {head_dim: $hidden_size // $num_attention_heads}

norm: {eps: $layer_norm_eps}

layer:
  mixer: {bias: $attention_bias, rope: {settings: $rope_parameters, partial: true}}
  ffn: {parallel: $use_parallel_residual, width: $intermediate_size, activation: $hidden_act}

training: {dropout: {hidden_dropout: [embedding, branches]}}

weights:
  safetensors:
    prefix: [gpt_neox, ""]
    embedding: embed_in
    final_norm: final_layer_norm
    head: [/embed_out, /lm_head]
    layer:
      prefix: layers.{layer}
      mixer: {q+k+v: {name: attention.query_key_value}, out: attention.dense}
    skip: ["*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"]
  mlx: {head: embed_out, layer: {prefix: "h.{layer}"}}
  gguf:
    architecture: gptneox
    config:
      layer_norm_eps: $attention.layer_norm_epsilon
      use_parallel_residual: $use_parallel_residual
      rotary_pct: $config.partial_rotary_factor
      hidden_act: $hidden_activation or gelu
    constraints:
      $hidden_act in [gelu, gelu_new, gelu_fast, gelu_pytorch_tanh]: its activation is always GELU
    cautions:
      $attention_bias: llama.cpp needs attention's biases
    own_head: true

fuzz:
  values: {rotary_emb_base: [10000, 100], rotary_pct: [0.5, 1.0, 0.25]}
