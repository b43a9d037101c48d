# The metadata and tensor names that GGUF's architectures share. A spec takes them up by naming its architecture.
spec_version: 1

weights:
  gguf:
    config:
      vocab_size: $shapes['token_embd.weight'][0] if $shapes['token_embd.weight'] else $vocab_size or 1
      hidden_size: $embedding_length
      intermediate_size: $feed_forward_length
      num_hidden_layers: $block_count
      max_position_embeddings: $context_length
      num_attention_heads: $attention.head_count
      num_key_value_heads: $attention.head_count_kv or $attention.head_count
      head_dim: &head_dim $attention.key_length or $embedding_length // $attention.head_count
      rms_norm_eps: $attention.layer_norm_rms_epsilon
      attention_bias: $shapes['blk.0.attn_output.bias'] != null
      _qkv_bias: $shapes['blk.0.attn_q.bias'] != null or $shapes['blk.0.attn_qkv.bias'] != null
      tie_word_embeddings: $shapes['output.weight'] == null
      rope_parameters: &rope
        rope_theta: $rope.freq_base or 10000.0
        match: two_tables if $shapes['rope_factors_long.weight'] and not $shapes['rope_freqs.weight']
          else $rope.scaling.type or (linear if $rope.scaling.factor or $rope.scale_linear else none)
        cases:
          none:
            rope_type: default
            match: $shapes['rope_freqs.weight']
            cases:
              true:  # a divisor for each pair, as Llama 3 has: longrope with one regime
                rope_type: longrope
                short_factor: $vectors['rope_freqs.weight']
                long_factor: $vectors['rope_freqs.weight']
                factor: 1.0
                attention_factor: 1.0
                original_max_position_embeddings: $context_length
          linear: {rope_type: linear, factor: $rope.scaling.factor or $rope.scale_linear or 1.0}
          yarn:
            rope_type: yarn
            factor: $rope.scaling.factor or 1.0
            original_max_position_embeddings: $rope.scaling.original_context_length or $context_length
            beta_fast: $rope.scaling.yarn_beta_fast or 32.0
            beta_slow: $rope.scaling.yarn_beta_slow or 1.0
            truncate: $rope.scaling.yarn_truncate != false
          two_tables:
            rope_type: longrope
            short_factor: $vectors['rope_factors_short.weight']
            long_factor: $vectors['rope_factors_long.weight']
            attention_factor: $rope.scaling.attn_factor or 1.0
            original_max_position_embeddings: $rope.scaling.original_context_length or $context_length
      _rope: *rope  # for a spec that nests the settings
    fixed:
      attention.causal: true
      attention.value_length: *head_dim
      rope.dimension_count: *head_dim
      rope.scaling.attn_factor: $rope.scaling.attn_factor if $shapes['rope_factors_long.weight'] else 1.0
      rope.scaling.yarn_ext_factor: 1.0
      expert_count: 0
      expert_used_count: $expert_used_count if $expert_count else 0
      expert_gating_func: 1  # softmax
      expert_group_count: [0, 1]
      expert_group_used_count: [0, 1]
      expert_weights_scale: [0.0, 1.0]
      nextn_predict_layers: 0
      outer.prism.hadamard.version: null  # weights that are stored rotated
    inert:
      rope.scaling.finetuned: a note on training
      rope.scaling.yarn_attn_factor: the converter fills it from either of two settings, and llama.cpp ignores it
      rope.dimension_sections: on text, every axis has the same position
      pooling_type: for embeddings only
      tensor_data_layout: a note on the source
      attention.layer_norm_epsilon: the converter copies it from any config that has it
    derived:
      rope_settings: $rope_parameters.full_attention or $rope_parameters
      rope_is_yarn: $rope_settings.rope_type == yarn
      head_width: $head_dim or $num_attention_heads and $hidden_size // $num_attention_heads
      heads_add_up: $head_width * $num_attention_heads == $hidden_size
      rotary_width: $rope_settings and $head_width
      axis_pairs: $rope_settings.mrope_section or repeat($rotary_width // 2, 3)
      rope_sections: ["$axis_pairs[0]", "$axis_pairs[1]", "$axis_pairs[2]", 0]
    metadata:
      vocab_size: $vocab_size
      attention.value_length: $head_dim
      rope.dimension_count: $rotary_width
      rope.freq_base: $rope_settings.rope_theta
      rope.scaling.type: $rope_settings.rope_type if $rope_settings.rope_type in [linear, yarn] else null
      rope.scaling.factor: $rope_settings.factor or $max_position_embeddings / $rope_settings.original_max_position_embeddings
        if $rope_settings.rope_type in [linear, yarn] else null
      rope.scaling.original_context_length: $rope_settings.original_max_position_embeddings if $rope_is_yarn else null
      rope.scaling.yarn_beta_fast: $rope_settings.beta_fast if $rope_is_yarn else null
      rope.scaling.yarn_beta_slow: $rope_settings.beta_slow if $rope_is_yarn else null
      rope.scaling.yarn_truncate: $rope_settings.truncate if $rope_is_yarn else null
    names:
      embedding: token_embd
      positions: position_embd
      embedding_norm: token_embd_norm
      final_norm: output_norm
      head: output
      layer:
        prefix: blk.{layer}
        mixer: {norm: attn_norm, q+k+v: attn_qkv, q: attn_q, k: attn_k, v: attn_v, out: attn_output,
                q_norm: attn_q_norm, k_norm: attn_k_norm, sinks: attn_sinks, post_norm: post_attention_norm}
        ffn:
          norm: ffn_norm
          post_norm: post_ffw_norm
          gate: ffn_gate
          up: ffn_up
          down: ffn_down
          router: ffn_gate_inp
          choice_bias: exp_probs_b.bias
          experts: {gate+up: ffn_gate_up_exps, gate: ffn_gate_exps, up: ffn_up_exps, down: ffn_down_exps}
          shared: {gate: ffn_gate_shexp, up: ffn_up_shexp, down: ffn_down_shexp}
          shared_gate: {name: ffn_gate_inp_shexp, shape: [-1]}
      skip:  # the tables that the config took in
        - ('rope_f*.weight' if ($rope_parameters.full_attention or $rope_parameters)[short_factor] else null)
