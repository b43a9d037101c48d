# The usual decoder: RMSNorm, grouped-query attention with rotary positions, and a gated MLP, under llama's names.
spec_version: 1
extends: gguf

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: silu, rms_norm_eps: 1e-6, attention_bias: false, mlp_bias: false}
  if_null:
    num_key_value_heads: $num_attention_heads
    head_dim: $hidden_size // $num_attention_heads

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    block: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    rope: {settings: $rope_parameters}
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_act, bias: $mlp_bias}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer: {norm: input_layernorm, q: self_attn.q_proj, k: self_attn.k_proj, v: self_attn.v_proj,
              out: self_attn.o_proj}
      ffn: {norm: post_attention_layernorm, gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
    skip: ["*.rotary_emb.inv_freq"]
  gguf:  # used only by a spec that names its GGUF architecture
    config: {mlp_bias: "$shapes['blk.0.ffn_down.bias'] != null"}
    names:
      layer:
        mixer:
          permuted: {q | k: {swap: [2, $head_dim // 2]}}  # each rotary pair lies side by side
