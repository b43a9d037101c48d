# Qwen4: Qwen 3.5's mixers on gated residual streams. Its attention sees only the blocks of keys that an indexer picks.
# The first type wraps the text model with a vision tower; the second is the text model alone.
spec_version: 1
model_type: [qwen4, qwen4_text]
architectures: [Qwen4ForConditionalGeneration, Qwen4ForCausalLM]
extends: parts/gated_streams

config:
  section: text_config
  defaults: {intermediate_size: 12288, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256,
             attention_bias: false, linear_num_key_heads: 16, linear_num_value_heads: 32, linear_conv_kernel_dim: 4,
             linear_key_head_dim: 128, linear_value_head_dim: 128, full_attention_interval: 4,
             indexer_n_heads: 16, indexer_head_dim: 256, indexer_budget: 2048, indexer_compress_ratio: 4,
             hidden_act: silu, rms_norm_eps: 1e-6, max_position_embeddings: 32768}
  if_null: {outer.tie_word_embeddings: $tie_word_embeddings, output_gate_type: $hidden_act}
  per_layer:
    layer_types: linear_attention if ($layer + 1) % $full_attention_interval else indexed_attention
  fixed: {indexer_kv_heads: 1, attn_output_gate: true}
  constraints:
    $output_gate_type in [silu, sigmoid]: the DeltaNet's output gate is silu or sigmoid
    not $indexer_compress_ratio or ($indexer_budget or 0) % $indexer_compress_ratio == 0:
      the indexer's budget must be whole blocks

norm: {block: rms_norm, eps: $rms_norm_eps, zero_centered: true}

layer:
  mixer:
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
        gate_activation: $output_gate_type
        out_norm: {zero_centered: false}
      indexed_attention | full_attention:
        block: attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        bias: $attention_bias
        qk_norm: per_head
        rope: {settings: $rope_parameters, partial: true}
        output_gate: per_channel
        select:
          budget: $indexer_budget
          heads: $indexer_n_heads
          head_dim: $indexer_head_dim
          scoring: summed
          q_norm: true
          k_norm: true
          rope: true
          blocks: {size: $indexer_compress_ratio, pool: mean, norm_pooled: true}
  ffn: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

head: {tied: $outer.tie_word_embeddings}

chat: {tool_format: xml, thinking: [<think>, </think>]}

weights:
  safetensors:
    prefix: [model.language_model, model]
    embedding: embed_tokens
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        gated_delta_net: {prefix: linear_attn, q+k+v: in_proj_qkv, gate: in_proj_z, beta: in_proj_b,
                          decay: in_proj_a, conv: conv1d, log_rate: A_log, decay_bias: dt_bias,
                          out_norm: norm, out: out_proj}
        attention: {prefix: self_attn, q+gate: {name: q_proj, ungroup: heads}, k: k_proj, v: v_proj,
                    q_norm: q_norm, k_norm: k_norm, out: o_proj, index_q+index_k: indexer.index_qk_proj,
                    index_q_norm: indexer.q_layernorm, index_k_norm: indexer.k_layernorm}
      ffn: {gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj}
    skip: [model.visual.*, mtp.*]  # the vision tower and the draft head

fuzz:
  values: {output_gate_type: [sigmoid, silu, null]}
