# The first Qwen. transformers has no class for it, so it is tested against qwen2 and not fuzzed.
spec_version: 1
model_type: qwen
architectures: [QWenLMHeadModel]
extends: parts/gguf

config:
  required: [intermediate_size, num_attention_heads, seq_length]
  defaults: {kv_channels: 128, layer_norm_epsilon: 1e-6, no_bias: true, rotary_emb_base: 10000,
             rotary_pct: 1.0, use_dynamic_ntk: true, use_logn_attn: true, max_position_embeddings: 8192}
  derived:
    # Both ways of stretching the context begin past seq_length. Neither is implemented, so it ends there.
    max_position_embeddings: $seq_length if $use_dynamic_ntk or $use_logn_attn else $max_position_embeddings
  fixed: {use_cache_quantization: false, apply_residual_connection_post_layernorm: false}
  constraints:
    $kv_channels * $num_attention_heads == $hidden_size: the heads must make up the hidden size
  inert: [scale_attn_weights]

norm: {block: rms_norm, eps: $layer_norm_epsilon}

layer:
  mixer:
    norm: before
    block: attention
    heads: $num_attention_heads
    bias: true
    out_bias: not $no_bias
    rope: {settings: {rope_theta: $rotary_emb_base, partial_rotary_factor: $rotary_pct}, partial: true}
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size // 2, activation: silu, bias: not $no_bias}

weights:
  safetensors:
    prefix: [transformer, ""]
    embedding: wte
    final_norm: ln_f
    head: /lm_head
    layer:
      prefix: h.{layer}
      mixer: {norm: ln_1, q+k+v: attn.c_attn, out: attn.c_proj}
      ffn: {norm: ln_2, gate: mlp.w2, up: mlp.w1, down: mlp.c_proj}
    skip: ["*.rotary_emb.inv_freq", transformer.visual.*]
  gguf:
    architecture: qwen
    config:
      seq_length: $context_length
      kv_channels: $embedding_length // $attention.head_count
      layer_norm_epsilon: $attention.layer_norm_rms_epsilon or $attention.layer_norm_epsilon
      rotary_emb_base: $rope.freq_base or 10000.0
    fixed: {rope.scaling.type: none, rope.scaling.factor: 1.0, rope.scale_linear: 1.0}
    metadata: {rope.freq_base: $rotary_emb_base}
    own_head: true
    names:
      layer:
        mixer: {q: $remove, k: $remove, v: $remove}
