spec_version: 1
model_type: [qwen3_5_moe, qwen3_5_moe_text]
architectures: [Qwen3_5MoeForConditionalGeneration, Qwen3_5MoeForCausalLM]

config:
  section: text_config
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 2, head_dim: 256, partial_rotary_factor: 0.25, attention_bias: false, linear_num_key_heads: 16,
    linear_num_value_heads: 32, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
    full_attention_interval: 4, hidden_act: silu, rms_norm_eps: 1.0e-06, max_position_embeddings: 32768, num_experts: 256,
    num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
  if_null: {outer.tie_word_embeddings: $tie_word_embeddings}
  per_layer: {layer_types: linear_attention if ($layer + 1) % $full_attention_interval else full_attention}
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
  ffn:
    norm: before
    block: moe
    experts: $num_experts
    width: $moe_intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: true}
    shared: {width: $shared_expert_intermediate_size, output_gate: true}

head: {tied: $outer.tie_word_embeddings}

draft:
  config:
    layer_types: [full_attention]

chat:
  tool_format: xml
  thinking: [<think>, </think>]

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
        gated_delta_net: {prefix: linear_attn, q+k+v: in_proj_qkv, gate: in_proj_z, beta: in_proj_b, decay: in_proj_a,
          conv: conv1d, log_rate: A_log, decay_bias: dt_bias, out_norm: norm, out: out_proj}
        attention:
          prefix: self_attn
          q+gate: {name: q_proj, ungroup: heads}
          k: k_proj
          v: v_proj
          q_norm: q_norm
          k_norm: k_norm
          out: o_proj
      ffn:
        norm: post_attention_layernorm
        gate: mlp.gate_proj
        up: mlp.up_proj
        down: mlp.down_proj
        router: mlp.gate
        experts:
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
          - {prefix: 'mlp.experts.{expert}', gate: gate_proj, up: up_proj, down: down_proj}
        shared: {prefix: mlp.shared_expert, gate: gate_proj, up: up_proj, down: down_proj}
        shared_gate: mlp.shared_expert_gate
    draft: {prefix: mtp, token_norm: pre_fc_norm_embedding, hidden_norm: pre_fc_norm_hidden, join: fc, final_norm: norm}
    skip: [model.visual.*, mtp.*]
  gguf:
    config:
      vocab_size: $shapes['token_embd.weight'][0] if $shapes['token_embd.weight'] else $vocab_size or 1
      hidden_size: $embedding_length
      intermediate_size: $feed_forward_length or $expert_feed_forward_length
      num_hidden_layers: $block_count - ($nextn_predict_layers or 0)
      max_position_embeddings: $context_length
      num_attention_heads: $attention.head_count
      num_key_value_heads: $attention.head_count_kv or $attention.head_count
      head_dim: $attention.key_length or $embedding_length // $attention.head_count
      rms_norm_eps: $attention.layer_norm_rms_epsilon
      attention_bias: $shapes['blk.0.attn_output.bias'] != null
      tie_word_embeddings: $shapes['output.weight'] == null
      rope_parameters:
        rope_theta: $rope.freq_base or 10000.0
        match: $rope.scaling.type or (linear if $rope.scaling.factor or $rope.scale_linear else none)
        cases:
          none:
            rope_type: default
            match: $shapes['rope_freqs.weight']
            cases:
              "true": {rope_type: longrope, short_factor: '$vectors[''rope_freqs.weight'']', long_factor: '$vectors[''rope_freqs.weight'']',
                factor: 1.0, attention_factor: 1.0, original_max_position_embeddings: $context_length}
          linear: {rope_type: linear, factor: $rope.scaling.factor or $rope.scale_linear or 1.0}
          yarn: {rope_type: yarn, factor: $rope.scaling.factor or 1.0, original_max_position_embeddings: $rope.scaling.original_context_length
              or $context_length, attention_factor: $rope.scaling.yarn_attn_factor, beta_fast: $rope.scaling.yarn_beta_fast
              or 32.0, beta_slow: $rope.scaling.yarn_beta_slow or 1.0, truncate: $rope.scaling.yarn_truncate !=
              false}
        partial_rotary_factor: ($rope.dimension_count or $attention.key_length) / $attention.key_length
      mtp_num_hidden_layers: $nextn_predict_layers or 0
      linear_num_key_heads: $ssm.group_count
      linear_num_value_heads: $ssm.time_step_rank
      linear_key_head_dim: $ssm.state_size
      linear_value_head_dim: $ssm.inner_size // $ssm.time_step_rank
      linear_conv_kernel_dim: $ssm.conv_kernel
      layer_types: linear_attention if ($attention.recurrent_layers[$layer] if $attention.recurrent_layers else
        ($layer + 1) % ($full_attention_interval or 4)) else full_attention
      num_experts: $expert_count
      num_experts_per_tok: $expert_used_count
      moe_intermediate_size: $expert_feed_forward_length or $feed_forward_length // $expert_used_count
      shared_expert_intermediate_size: $expert_shared_feed_forward_length or $feed_forward_length
      norm_topk_prob: true
    fixed:
      attention.causal: true
      attention.value_length: $attention.key_length or $embedding_length // $attention.head_count
      rope.dimension_count: int($attention.key_length * ($rope.dimension_count / $attention.key_length))
      rope.scaling.attn_factor: 1.0
      rope.scaling.yarn_ext_factor: 1.0
      expert_count: $expert_count
      expert_used_count: $expert_used_count if $expert_count else 0
      expert_gating_func: 1
      expert_group_count: [0, 1]
      expert_group_used_count: [0, 1]
      expert_weights_scale: [0.0, 1.0]
      outer.prism.hadamard.version: null
    inert: [rope.scaling.finetuned, pooling_type, rope.dimension_sections]
    names:
      embedding: token_embd
      final_norm: output_norm
      head: output
      layer:
        prefix: blk.{layer}
        mixer:
          norm: attn_norm
          q+k+v: attn_qkv
          q: attn_q
          k: attn_k
          v: attn_v
          out: attn_output
          q_norm: attn_q_norm
          k_norm: attn_k_norm
          stored_as: {norm: one_plus}
          gated_delta_net:
            q+k+v+gate: attn_qkv_gate
            q+k+v: attn_qkv
            gate: attn_gate
            beta+decay: ssm_beta_alpha
            beta: ssm_beta
            decay: ssm_alpha
            conv: ssm_conv1d
            log_rate: ssm_a
            decay_bias: ssm_dt.bias
            out_norm: ssm_norm
            out: ssm_out
            stored_as: {log_rate: negative_exp}
            permuted:
              beta | decay | log_rate | decay_bias:
                swap: [$linear_num_key_heads, $linear_num_value_heads // $linear_num_key_heads]
              v | gate:
                swap: [$linear_num_key_heads, $linear_num_value_heads // $linear_num_key_heads]
                unit: $linear_value_head_dim
              conv:
                swap: [$linear_num_key_heads, $linear_num_value_heads // $linear_num_key_heads]
                unit: $linear_value_head_dim
                after: 2 * $linear_num_key_heads * $linear_key_head_dim
              out:
                swap: [$linear_num_key_heads, $linear_num_value_heads // $linear_num_key_heads]
                unit: $linear_value_head_dim
                columns: true
          attention:
            q+gate+k+v: {name: attn_qkv, ungroup: heads, alternating: q+gate}
            q+gate: {name: attn_q, ungroup: heads}
            k: attn_k
            v: attn_v
            out: attn_output
            q_norm: attn_q_norm
            k_norm: attn_k_norm
            stored_as: {q_norm | k_norm: one_plus}
        ffn:
          norm: post_attention_norm
          gate: ffn_gate
          up: ffn_up
          down: ffn_down
          router: ffn_gate_inp
          experts: {gate+up: ffn_gate_up_exps, gate: ffn_gate_exps, up: ffn_up_exps, down: ffn_down_exps}
          shared: {gate: ffn_gate_shexp, up: ffn_up_shexp, down: ffn_down_shexp}
          shared_gate: ffn_gate_inp_shexp
          stored_as: {norm: one_plus}
      skip: ['''rope_freqs.weight'' if $rope_parameters.short_factor else null']
      stored_as: {final_norm: one_plus}
      draft_layers: $outer.mtp_num_hidden_layers
      draft:
        after_layers: true
        prefix: blk.{layer}
        layer:
          prefix: ""
        token_norm: nextn.enorm
        hidden_norm: nextn.hnorm
        join: nextn.eh_proj
        final_norm: nextn.shared_head_norm
        stored_as: {token_norm | hidden_norm | final_norm: one_plus}
    architecture: qwen35moe
