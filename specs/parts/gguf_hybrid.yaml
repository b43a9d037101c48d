# Over parts/gguf, for attention in only some layers. A file gives no key heads to those where `recurrent` holds.
spec_version: 1

weights:
  gguf:
    config:
      _kv_heads: at($attention.head_count_kv, $layer)
      num_key_value_heads: max($config._kv_heads) or $attention.head_count
      attention_bias: $shapes['blk.*.attn_output.bias'] != null
    metadata:
      attention.head_count_kv: 0 if $recurrent else $num_key_value_heads
