# GPT-Neo and TinyStories: learned positions, unscaled scores, and a window in the local layers.
spec_version: 1
model_type: gpt_neo
architectures: [GPTNeoForCausalLM]
extends: parts/plain_decoder

config:
  defaults: {window_size: 256}
  if_null: {intermediate_size: 4 * $hidden_size, attention_types: [[[global, local], 12]]}
  aliases: {num_attention_heads: num_heads, num_hidden_layers: num_layers}
  derived:  # attention_types lists [pattern, repeats]; a config with several must list attention_layers too
    pattern: $attention_types[0][0] if len($attention_types) == 1 else [null]
  per_layer:
    attention_layers: $pattern[$layer % len($pattern)]

embedding: {learned_positions: true}

layer:
  mixer:
    bias: false
    out_bias: true
    scores: {scale: 1}
    window:
      match: $attention_layers[$layer]
      cases: {global: null, local: $window_size}
  ffn: {width: $intermediate_size}

weights:
  safetensors:
    positions: wpe
    layer:
      mixer: {q: attn.attention.q_proj, k: attn.attention.k_proj, v: attn.attention.v_proj,
              out: attn.attention.out_proj}
      ffn: {up: mlp.c_fc, down: mlp.c_proj}
    skip: ["*.attention.bias", "*.attention.masked_bias"]  # the causal mask

fuzz:
  always: [attention_types]
  values:
    attention_types:
      - [[[local], $num_hidden_layers]]
      - [[[global, local], $num_hidden_layers // 2]]
      - [[[local], 1], [[global], $num_hidden_layers - 1]]
  unreachable:
    config.derived.pattern unless len($attention_types) == 1: such a config must list attention_layers
