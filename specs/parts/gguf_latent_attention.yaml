# Over parts/gguf, for latent attention. A file describes it as one key head that holds the latent vector.
spec_version: 1

weights:
  gguf:
    config:
      head_dim: $remove
      num_key_value_heads: $remove
      q_lora_rank: $attention.q_lora_rank or null
      kv_lora_rank: $attention.kv_lora_rank
      qk_rope_head_dim: $rope.dimension_count
      # Files from before April 2025 have no keys that end in _mla, and have attn_kv_b.
      qk_nope_head_dim: ($attention.key_length_mla or $attention.key_length) - $rope.dimension_count
      v_head_dim: $attention.value_length_mla or $attention.value_length
      attention_bias: $shapes['blk.*.attn_kv_a_mqa.bias'] != null
      _yarn_weight: $rope.scaling.yarn_log_multiplier and 10 * $rope.scaling.yarn_log_multiplier
      rope_parameters: {mscale: $config._yarn_weight, mscale_all_dim: $config._yarn_weight}
    fixed: {attention.value_length: $remove, rope.dimension_count: $remove}
    inert: {attention.head_count_kv: all heads share one latent vector}
    metadata:
      attention.head_count_kv: 1
      attention.q_lora_rank: $q_lora_rank or 0
      attention.key_length: $kv_lora_rank + ($qk_rope_head_dim or 0)
      attention.value_length: $kv_lora_rank
      attention.key_length_mla: $qk_nope_head_dim + ($qk_rope_head_dim or 0)
      attention.value_length_mla: $v_head_dim
      rope.dimension_count: $qk_rope_head_dim or 0
      rope.scaling.yarn_log_multiplier: $yarn_weight / 10 if $yarn_weight else null
    cautions:
      not $attention_bias: llama.cpp has no biases in latent attention
    names:
      layer:
        mixer:
          permuted: $remove
          latent_attention:
            q_latent: attn_q_a
            q_norm: attn_q_a_norm
            q: attn_q_b if $q_lora_rank else attn_q
            kv_latent+k_rope: attn_kv_a_mqa
            kv_norm: attn_kv_a_norm
            k+v: {name: attn_kv_b, ungroup: heads}
            k: {name: attn_k_b, transpose: true, shape: [$num_attention_heads, $kv_lora_rank, $qk_nope_head_dim]}
            v: {name: attn_v_b, shape: [$num_attention_heads, $v_head_dim, $kv_lora_rank]}
            gate: attn_gate
            sinks: attn_sinks
            out: attn_output
