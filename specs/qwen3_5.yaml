# Qwen 3.5, 3.6 and 3.8: three layers of Gated DeltaNet to each one of gated attention.
# Published checkpoints wrap the text model with a vision tower; the second type is the text model alone.
spec_version: 1
model_type: [qwen3_5, qwen3_5_text]
architectures: [Qwen3_5ForConditionalGeneration, Qwen3_5ForCausalLM]
extends: [parts/gguf_delta_net, towers/qwen3_5]

config:
  section: text_config
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 4, head_dim: 256, partial_rotary_factor: 0.25, attention_bias: false,
             linear_num_key_heads: 16, linear_num_value_heads: 32, linear_conv_kernel_dim: 4,
             linear_key_head_dim: 128, linear_value_head_dim: 128, full_attention_interval: 4,
             hidden_act: silu, rms_norm_eps: 1e-6, max_position_embeddings: 32768}
  if_null: {outer.tie_word_embeddings: $tie_word_embeddings}
  per_layer:
    layer_types: linear_attention if ($layer + 1) % $full_attention_interval else full_attention
  fixed: {attn_output_gate: true, output_gate_type: swish}

norm: {block: rms_norm, eps: $rms_norm_eps, zero_centered: true}

layer:
  mixer:
    norm: before
    match: $layer_types[$layer]
    cases:
      linear_attention:
        block: gated_delta_net
        key_heads: $linear_num_key_heads
        value_heads: $linear_num_value_heads
        key_dim: $linear_key_head_dim
        value_dim: $linear_value_head_dim
        conv_taps: $linear_conv_kernel_dim
        activation: $hidden_act
        out_norm: {zero_centered: false}
      full_attention:
        block: attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        bias: $attention_bias
        qk_norm: per_head
        rope: {settings: $rope_parameters, partial: true}
        output_gate: per_channel
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

head: {tied: $outer.tie_word_embeddings}

draft:
  config: {layer_types: [full_attention]}

chat: {tool_format: xml, thinking: [<think>, </think>]}

weights:
  safetensors:
    prefix: [model.language_model, model]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm
        gated_delta_net: {prefix: linear_attn, q+k+v: in_proj_qkv, gate: in_proj_z, beta: in_proj_b,
                          decay: in_proj_a, conv: conv1d, log_rate: A_log, decay_bias: dt_bias,
                          out_norm: norm, out: out_proj}
        attention: {prefix: self_attn, q+gate: {name: q_proj, ungroup: heads}, k: k_proj, v: v_proj,
                    q_norm: q_norm, k_norm: k_norm, out: o_proj}
      ffn: {norm: post_attention_layernorm, gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
    draft: {prefix: mtp, token_norm: pre_fc_norm_embedding, hidden_norm: pre_fc_norm_hidden, join: fc,
            final_norm: norm}
    skip: [model.visual.*, mtp.*]  # the tower and the draft head, which load when needed
  mlx:
    stored_as: {final_norm: one_plus}
    layer:
      mixer: {stored_as: {norm: one_plus}, attention: {stored_as: {q_norm | k_norm: one_plus}}}
      ffn: {stored_as: {norm: one_plus}}
  gguf: {architecture: qwen35}
