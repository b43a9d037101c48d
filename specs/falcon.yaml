# Falcon 1 and 2, and the RefinedWeb models: one key head or several, one norm or two, rotation or ALiBi.
spec_version: 1
model_type: falcon
architectures: [FalconForCausalLM]
extends: [parts/plain_decoder, parts/megatron_names]

config:
  defaults: {new_decoder_architecture: false, multi_query: true, parallel_attn: true, alibi: false,
             bias: false, activation: gelu}
  if_null:
    num_kv_heads: $num_attention_heads
    ffn_hidden_size: 4 * $hidden_size
    num_ln_in_parallel_attn: 2 if $new_decoder_architecture else 1
  aliases: {hidden_size: n_embed}
  derived: {two_norms: $parallel_attn and $num_ln_in_parallel_attn == 2}
  constraints:
    $parallel_attn or not $new_decoder_architecture: the new decoder is always parallel
    $num_ln_in_parallel_attn in [1, 2]: there is one norm or there are two
    $new_decoder_architecture or not $two_norms: only the new decoder has two parallel norms
    $new_decoder_architecture or $multi_query or $num_kv_heads == $num_attention_heads:
      only the new decoder has groups of heads

layer:
  mixer:
    kv_heads: 1 if $multi_query and not $new_decoder_architecture else $num_kv_heads
    bias: $bias
    match: $alibi
    cases:
      true: {scores: {alibi: {scaled: true, bfloat16: true}}}
      false: {rope: {settings: $rope_parameters}}
  ffn:
    norm: shared if $parallel_attn and not $two_norms else before
    parallel: $parallel_attn
    width: $ffn_hidden_size
    activation: $activation
    bias: $bias

weights:
  safetensors:
    embedding: word_embeddings
    layer:
      match: $two_norms
      cases:
        true: {mixer: {norm: ln_attn}, ffn: {norm: ln_mlp}}
  gguf:
    architecture: falcon
    config:
      new_decoder_architecture: true  # which covers the older layouts that the converter can write
      num_kv_heads: $config.num_key_value_heads
      num_ln_in_parallel_attn: 2 if $shapes['blk.0.attn_norm_2.weight'] else 1
      ffn_hidden_size: $shapes['blk.0.ffn_up.weight'][0] if $shapes['blk.0.ffn_up.weight'] else $feed_forward_length
    metadata:
      attention.head_count_kv: 1 if $multi_query and not $new_decoder_architecture else $num_kv_heads
      feed_forward_length: $ffn_hidden_size
    names:
      layer:
        match: $two_norms
        cases:
          true: {mixer: {norm: attn_norm_2}, ffn: {norm: attn_norm}}

fuzz:
  values:
    hidden_dropout: [0.0, 0.1]  # transformers fails on null
    attention_dropout: [0.0, 0.1]
    num_attention_heads: [2, 12, 4, 1, 3, 6]  # with up to 8 heads, bfloat16 holds each ALiBi slope exactly
