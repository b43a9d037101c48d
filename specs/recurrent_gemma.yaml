# RecurrentGemma (Griffin): two layers of a gated linear recurrent unit to each one of local attention.
spec_version: 1
model_type: recurrent_gemma
architectures: [RecurrentGemmaForCausalLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {block_types: [recurrent, recurrent, attention], conv1d_width: 4, attention_window_size: 2048,
             head_dim: $hidden_size // $num_attention_heads, attention_bias: false, partial_rotary_factor: 0.5,
             hidden_activation: gelu_pytorch_tanh, rms_norm_eps: 1e-6, logits_soft_cap: 30.0,
             tie_word_embeddings: true,
             max_position_embeddings: 262144}  # the model has no limit
  aliases: {attention_window_size: sliding_window}
  if_null: {lru_width: $hidden_size, num_key_value_heads: $num_attention_heads}
  derived:  # the distance between neighbouring bfloat16 numbers near the root of the hidden size
    spacing: 2 ** (int(log($hidden_size) / log(4)) - 7)
  constraints:
    $rope_parameters.rope_type == default: this model has no scaling of rotary positions

norm: {block: rms_norm, eps: $rms_norm_eps, zero_centered: true}

embedding:
  scale: int(sqrt($hidden_size) / $spacing + 0.5) * $spacing  # rounded to bfloat16, whatever the model's type

layer:
  mixer:
    norm: before
    match: $block_types[$layer % len($block_types)]
    cases:
      recurrent:
        block: gated_lru
        width: $lru_width
        heads: $num_attention_heads
        conv_taps: $conv1d_width
        gate_activation: $hidden_activation
      attention:
        block: attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        bias: $attention_bias
        out_bias: true
        window: $attention_window_size
        rope: {settings: $rope_parameters, partial: true}
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size // 2, activation: $hidden_activation, bias: true}

head: {soft_cap: $logits_soft_cap}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: final_norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: temporal_pre_norm
        gated_lru:
          prefix: temporal_block
          x: linear_x
          gate: linear_y
          conv: conv_1d
          input_gate: {name: rg_lru.input_gate_weight, bias: rg_lru.input_gate_bias, transpose: true}
          decay_gate: {name: rg_lru.recurrent_gate_weight, bias: rg_lru.recurrent_gate_bias, transpose: true}
          rate: rg_lru.recurrent_param
          out: linear_out
        attention: {prefix: temporal_block, q: q_proj, k: k_proj, v: v_proj, out: o_proj}
      ffn: {norm: channel_pre_norm, gate: mlp_block.gate_proj, up: mlp_block.up_proj, down: mlp_block.down_proj}

fuzz:
  values:
    block_types: [[recurrent, attention], [recurrent], [attention, recurrent, recurrent], [attention]]
    rope_scaling: [null]
    rope_parameters:
      - null
      - {rope_type: default, rope_theta: 100.0}
      - {rope_type: default, rope_theta: 500.0, partial_rotary_factor: 1.0}
