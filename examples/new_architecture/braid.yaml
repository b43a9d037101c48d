# Braid: each layer runs a gated delta rule beside attention over a short window, and then an MLP.
spec_version: 1
model_type: braid

config:
  required: [num_attention_heads, head_dim, intermediate_size, sliding_window]

norm: {block: rms_norm, eps: 1e-6}

layer:
  near:
    norm: before
    block: attention
    heads: $num_attention_heads
    head_dim: $head_dim
    window: $sliding_window
    qk_norm: per_head
    rope: {settings: $rope_parameters}
  far:
    parallel: true
    norm: shared
    block: gated_delta_net
    key_heads: $num_attention_heads
    value_heads: $num_attention_heads
    key_dim: $head_dim
    value_dim: $head_dim
    conv_taps: 4
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: silu}

weights:
  safetensors:
    prefix: model
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      near:
        norm: input_norm
        attention: {prefix: near, q+k+v: qkv_proj, q_norm: q_norm, k_norm: k_norm, out: o_proj}
      far: {prefix: far, q+k+v+gate+beta+decay: in_proj, conv: conv, log_rate: log_rate, decay_bias: decay_bias,
            out_norm: norm, out: out_proj}
      ffn: {norm: ffn_norm, gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
