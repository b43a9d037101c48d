# Multi-head latent attention in place of llama's, under the keys and names that DeepSeek gave it.
spec_version: 1

config:
  defaults: {kv_lora_rank: 512, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64,
             v_head_dim: 128, rope_interleave: true}
  derived:
    yarn_weight: $rope_parameters.rope_type != default and $rope_parameters.mscale_all_dim
    yarn_gain: 1 + 0.1 * $yarn_weight * log(max($rope_parameters.factor, 1)) if $yarn_weight else 1

layer:
  mixer:
    block: latent_attention
    heads: $num_attention_heads
    kv_rank: $kv_lora_rank
    q_rank: $q_lora_rank
    key_dim: $qk_nope_head_dim
    rope_dim: $qk_rope_head_dim
    value_dim: $v_head_dim
    bias: $attention_bias
    latent_norm: {eps: 1e-6}
    rope: {settings: $rope_parameters, layout: interleaved if $rope_interleave else half}
    scores: {factor: $yarn_gain ** 2}

weights:
  safetensors:
    layer:
      mixer:
        latent_attention:
          prefix: self_attn
          q_latent: q_a_proj
          q_norm: q_a_layernorm
          q: [q_b_proj, q_proj]
          kv_latent+k_rope: kv_a_proj_with_mqa
          kv_norm: kv_a_layernorm
          k+v: {name: kv_b_proj, ungroup: heads}
          out: o_proj

fuzz:  # every head has keys of its own, and transformers fails on any other count
  values: {num_key_value_heads: [$num_attention_heads]}
  always: [num_key_value_heads]
