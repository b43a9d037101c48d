# Qwen3: grouped-query attention with a norm on each head's queries and keys.
spec_version: 1
model_type: qwen3
architectures: [Qwen3ForCausalLM]
extends: parts/gguf

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 32, head_dim: 128, hidden_act: silu, rms_norm_eps: 1e-6,
             attention_bias: false, max_position_embeddings: 32768,
             use_sliding_window: false, sliding_window: 4096, max_window_layers: 28}
  if_null: {num_key_value_heads: $num_attention_heads}
  derived:
    window: $sliding_window if $use_sliding_window else null
  per_layer:
    layer_types: sliding_attention if $window and $layer >= $max_window_layers else full_attention

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    block: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    qk_norm: per_head
    rope: {settings: $rope_parameters}
    window:
      match: $layer_types[$layer]
      cases: {full_attention: null, sliding_attention: $window}
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

chat: {tool_format: json, thinking: [<think>, </think>]}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer: {norm: input_layernorm, q: self_attn.q_proj, k: self_attn.k_proj, v: self_attn.v_proj,
              out: self_attn.o_proj, q_norm: self_attn.q_norm, k_norm: self_attn.k_norm}
      ffn: {norm: post_attention_layernorm, gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
  gguf:
    architecture: qwen3
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
