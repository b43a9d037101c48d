# GGUF's metadata and names for Gated DeltaNet between layers of gated attention, with a draft layer after the last.
spec_version: 1
extends: gguf

weights:
  gguf:
    config:
      num_hidden_layers: $block_count - ($nextn_predict_layers or 0)
      mtp_num_hidden_layers: $nextn_predict_layers or 0
      linear_num_key_heads: $ssm.group_count
      linear_num_value_heads: $ssm.time_step_rank
      linear_key_head_dim: $ssm.state_size
      linear_value_head_dim: $ssm.inner_size // $ssm.time_step_rank
      linear_conv_kernel_dim: $ssm.conv_kernel
      layer_types: linear_attention if ($attention.recurrent_layers[$layer] if $attention.recurrent_layers
        else ($layer + 1) % ($full_attention_interval or 4)) else full_attention
      rope_parameters:
        partial_rotary_factor: ($rope.dimension_count or $attention.key_length) / $attention.key_length
    fixed:
      rope.dimension_count: int($attention.key_length * ($rope.dimension_count / $attention.key_length))
      nextn_predict_layers: $remove
    derived:
      rotary_width: int($head_dim * ($rope_settings.partial_rotary_factor or 1))
      pairs: $rotary_width // 2
      sections: $rope_settings.mrope_section
    metadata:
      block_count: $num_hidden_layers
      nextn_predict_layers: null
      ssm.inner_size: $linear_num_value_heads * $linear_value_head_dim
      attention.recurrent_layers: $layer_types[$layer] == linear_attention
      rope.dimension_sections: [($pairs + 2) // 3, ($pairs + 1) // 3, $pairs // 3, 0]  # the three axes take turns
    cautions:
      $linear_key_head_dim == $linear_value_head_dim: llama.cpp has one width for the DeltaNet's keys and values
      not $attention_bias: llama.cpp has no bias on the attention's output here
      not $sections or $sections[1] >= ($pairs + 1) // 3 and $sections[2] >= $pairs // 3:
        the file divides the rotary pairs evenly among an image's axes, and mrope_section does not
    names:
      stored_as: {final_norm: one_plus}
      layer:
        mixer:
          stored_as: {norm: one_plus}
          gated_delta_net:
            q+k+v+gate: attn_qkv_gate
            q+k+v: attn_qkv
            gate: attn_gate
            beta+decay: ssm_beta_alpha
            beta: ssm_beta
            decay: ssm_alpha
            conv: ssm_conv1d
            log_rate: {name: ssm_a, bare: true}
            decay_bias: ssm_dt.bias
            out_norm: ssm_norm
            out: ssm_out
            stored_as: {log_rate: negative_exp}
            permuted:  # the first value head of every key head, then the second of each, and so on
              beta | decay | log_rate | decay_bias:
                swap: &heads [$linear_num_key_heads, $linear_num_value_heads // $linear_num_key_heads]
              v | gate: {swap: *heads, unit: $linear_value_head_dim}
              conv: {swap: *heads, unit: $linear_value_head_dim, after: 2 * $linear_num_key_heads * $linear_key_head_dim}
              out: {swap: *heads, unit: $linear_value_head_dim, columns: true}
          attention:
            q+gate+k+v: {name: attn_qkv, ungroup: heads, alternating: q+gate}
            q+gate: {name: attn_q, ungroup: heads}
            k: attn_k
            v: attn_v
            out: attn_output
            q_norm: attn_q_norm
            k_norm: attn_k_norm
            stored_as: {q_norm | k_norm: one_plus}
        ffn: {norm: post_attention_norm, stored_as: {norm: one_plus}}
      draft_layers: $outer.mtp_num_hidden_layers
      draft:
        after_layers: true
        prefix: blk.{layer}
        layer: {prefix: ""}
        token_norm: nextn.enorm
        hidden_norm: nextn.hnorm
        join: nextn.eh_proj
        final_norm: nextn.shared_head_norm
        stored_as: {token_norm | hidden_norm | final_norm: one_plus}
