# GPT-J: attention beside the MLP on one norm, with neighbouring channels rotated in part of each head.
spec_version: 1
model_type: gptj
architectures: [GPTJForCausalLM]
extends: [parts/plain_decoder, parts/short_keys]

config:
  defaults: {rotary_dim: 64, tie_word_embeddings: false}
  if_null: {n_inner: 4 * $hidden_size}

layer:
  mixer: {bias: false, rope: {settings: {rope_theta: 10000}, layout: interleaved, width: $rotary_dim}}
  ffn: {norm: shared, parallel: true, width: $n_inner}

head: {bias: true}

weights:
  safetensors:
    layer:
      mixer: {q: attn.q_proj, k: attn.k_proj, v: attn.v_proj, out: attn.out_proj}
      ffn: {up: mlp.fc_in, down: mlp.fc_out}
    skip: ["*.attn.bias", "*.attn.masked_bias"]  # the causal mask
