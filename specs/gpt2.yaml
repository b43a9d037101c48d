# GPT-2, DistilGPT2 and GPT-SW3: learned positions, and matrices that are stored transposed.
spec_version: 1
model_type: [gpt2, gpt-sw3]
architectures: [GPT2LMHeadModel]
extends: [parts/plain_decoder, parts/short_keys]

config:
  defaults: {max_position_embeddings: 1024, scale_attn_weights: true, scale_attn_by_inverse_layer_idx: false}
  if_null: {n_inner: 4 * $hidden_size}
  fixed: {add_cross_attention: false}

embedding: {learned_positions: true}

layer:
  mixer:
    scores:
      scale: null if $scale_attn_weights else 1
      factor: 1 / ($layer + 1) if $scale_attn_by_inverse_layer_idx else 1
  ffn: {width: $n_inner}

weights:
  safetensors:
    positions: wpe
    layer:
      mixer: {q+k+v: {name: attn.c_attn, transpose: true}, out: {name: attn.c_proj, transpose: true}}
      ffn: {up: {name: mlp.c_fc, transpose: true}, down: {name: mlp.c_proj, transpose: true}}
    skip: ["*.attn.bias", "*.attn.masked_bias"]  # the causal mask
  gguf:
    architecture: gpt2
    config:
      n_inner: $shapes['blk.0.ffn_up.weight'][0] if $shapes['blk.0.ffn_up.weight'] else $feed_forward_length
      max_position_embeddings: ($shapes['position_embd.weight'] or [$context_length])[0]
    metadata: {feed_forward_length: $n_inner, context_length: $max_position_embeddings}
