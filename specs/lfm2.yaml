# LFM2 and LFM2.5: gated short convolutions, with attention in some layers.
spec_version: 1
model_type: lfm2
architectures: [Lfm2ForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/gguf_short_convolution]

config:
  defaults: {num_key_value_heads: 8, conv_L_cache: 3, conv_bias: false, full_attn_idxs: null, norm_eps: 1e-5,
             block_ff_dim: $intermediate_size, block_auto_adjust_ff_dim: true, block_multiple_of: 256,
             block_ffn_dim_multiplier: 1.0, max_position_embeddings: 128000, rope_theta: 1000000.0,
             tie_word_embeddings: true, tie_embedding: $tie_word_embeddings}
  per_layer:
    layer_types: full_attention if $full_attn_idxs == null or $layer in $full_attn_idxs else conv
  derived:
    hidden_act: silu
    adjusted_width: int($block_ffn_dim_multiplier * (2 * $block_ff_dim // 3))
    rounded_width: ceil($adjusted_width / $block_multiple_of) * $block_multiple_of

norm: {eps: $norm_eps}

layer:
  mixer:
    bias: false
    match: $layer_types[$layer]
    cases:
      conv: {block: short_convolution, conv_taps: $conv_L_cache, bias: $conv_bias}
      full_attention: {}
  ffn: {width: $rounded_width if $block_auto_adjust_ff_dim else $block_ff_dim, bias: false}

head: {tied: $tie_embedding}

weights:
  safetensors:
    final_norm: embedding_norm
    layer:
      mixer:
        norm: operator_norm
        q_norm: self_attn.q_layernorm
        k_norm: self_attn.k_layernorm
        out: self_attn.out_proj
        short_convolution: {prefix: conv, in_gate+out_gate+x: in_proj, conv: conv, out: out_proj}
      ffn: {norm: ffn_norm, gate: feed_forward.w1, up: feed_forward.w3, down: feed_forward.w2}
  gguf:
    architecture: lfm2
    config:
      layer_types: full_attention if $config._kv_heads[$layer] else conv
      block_auto_adjust_ff_dim: false
    metadata:
      feed_forward_length: $rounded_width if $block_auto_adjust_ff_dim else $block_ff_dim
    cautions:
      $num_attention_heads * $head_dim == $hidden_size: llama.cpp needs heads that fill the hidden size here
    names: {final_norm: token_embd_norm}
