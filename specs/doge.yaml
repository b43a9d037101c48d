# Doge: attention that adds each key's importance to its scores, and a learned gain on the stream at every sum.
spec_version: 1
model_type: doge
architectures: [DogeForCausalLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: silu, rms_norm_eps: 1e-6, attention_bias: false, mlp_bias: false, keep_window_size: 2048}
  if_null:
    num_key_value_heads: $num_attention_heads
    head_dim: $hidden_size // $num_attention_heads
  fixed:
    is_moe: false  # transformers' router mixes the logits of different tokens, later ones included
    sliding_window: null

norm: {block: rms_norm, eps: $rms_norm_eps}
residual: {block: weighted_sum}

layer:
  mixer:
    norm: before
    block: importance_attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    budget: $keep_window_size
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
      mixer:
        norm: input_layernorm
        residual: {gain: input_residual}
        importance_attention: {prefix: self_attn, q: q_proj, k: k_proj, v: v_proj, q_norm: q_norm, k_norm: k_norm,
                               importance: dt_proj, rate: A, out: o_proj}
      ffn:
        norm: post_attention_layernorm
        residual: {gain: post_attention_residual}
        gated_mlp: {prefix: mlp, gate: gate_proj, up: up_proj, down: down_proj}

fuzz:
  values:
    # In the first layer, a repeated token's keys are equally important, and transformers breaks ties in no fixed order.
    vocab_size: [8009, 6007]
