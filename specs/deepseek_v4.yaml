# DeepSeek-V4: attention over a window and compressed blocks of tokens, hyper-connections, and experts in every layer.
# Where a tensor has several names, the first is DeepSeek's own.
spec_version: 1
model_type: deepseek_v4
architectures: [DeepseekV4ForCausalLM]
extends: [parts/hyper_connections, parts/gguf, parts/gguf_routing, parts/gguf_partial_rope,
          parts/gguf_hyper_connections]

config:
  required: [num_attention_heads]
  defaults: {head_dim: 512, q_lora_rank: 1024, o_groups: 8, o_lora_rank: 1024, sliding_window: 128,
             index_n_heads: 64, index_head_dim: 128, index_topk: 512, compress_ratios: null,
             compress_rates.compressed_sparse_attention: 4, compress_rates.heavily_compressed_attention: 128,
             compress_rate_csa: null, compress_rate_hca: null,
             qk_rope_head_dim: null, compress_rope_theta: 160000.0, max_position_embeddings: 1048576,
             n_routed_experts: 256, num_experts_per_tok: 6, moe_intermediate_size: 2048, num_hash_layers: null,
             scoring_func: sqrtsoftplus, routed_scaling_factor: 1.5, hidden_act: silu, swiglu_limit: 10.0,
             mlp_bias: false, rms_norm_eps: 1e-6}
  aliases: {n_routed_experts: num_local_experts, moe_intermediate_size: intermediate_size}
  fixed: {num_key_value_heads: 1, n_shared_experts: 1, norm_topk_prob: true, attention_bias: false}
  per_layer:
    layer_types:
      match: $compress_ratios[$layer] if $compress_ratios else 4 if $layer > 2 and $layer % 2 else 128
      cases: {0: sliding_attention, 4: compressed_sparse_attention, 128: heavily_compressed_attention}
    mlp_layer_types: hash_moe if $layer < (3 if $num_hash_layers == null else $num_hash_layers) else moe
  rope_by_kind:  # sliding layers have `main`, and the others `compress`
    main: {rope_type: default}
    compress: {rope_scaling: $rope_scaling, attention_factor: 1.0 if $rope_scaling else null}
  derived:
    sliding: $layer_types[$layer] == sliding_attention
    sparse_block: $compress_rate_csa or $compress_rates.compressed_sparse_attention
    heavy_block: $compress_rate_hca or $compress_rates.heavily_compressed_attention
    rope_share: $partial_rotary_factor or ($qk_rope_head_dim / $head_dim if $qk_rope_head_dim else 0.125)
    rope: $rope_parameters.main if $sliding else $rope_parameters.compress
    rope_by_kind: $rope_parameters.main.rope_theta != null
  constraints:
    not $rope_by_kind or not $rope_scaling: rope_scaling cannot be given beside rope_parameters
    not $rope_by_kind or $rope_parameters.main.partial_rotary_factor: main needs its partial_rotary_factor
    not $rope_by_kind or $rope_parameters.compress.partial_rotary_factor: compress needs its partial_rotary_factor
    $rope_parameters.main.rope_type != proportional: this rotary scaling is not implemented for this model
    $rope_parameters.compress.rope_type not in [proportional, longrope]:
      this rotary scaling is not implemented for this model

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    block: compressed_attention
    heads: $num_attention_heads
    head_dim: $head_dim
    q_rank: $q_lora_rank
    head_norm: {weight: false}
    window: $sliding_window
    sinks: true
    out_groups: $o_groups
    out_rank: $o_lora_rank
    rope:
      settings: $rope
      layout: interleaved
      partial: true
      match: $rope_by_kind
      cases:
        false: {width: int($head_dim * $rope_share), base: $rope_theta if $sliding else $compress_rope_theta}
    match: $layer_types[$layer]
    cases:
      sliding_attention: {}
      heavily_compressed_attention:
        compress: {size: $heavy_block}
      compressed_sparse_attention:
        compress: {size: $sparse_block, overlap: true}
        indexer: {blocks: $index_topk, heads: $index_n_heads, head_dim: $index_head_dim}
  ffn:
    norm: before
    block: moe
    experts: $n_routed_experts
    width: $moe_intermediate_size
    activation: {function: $hidden_act, limit: $swiglu_limit}
    shared: {width: $moe_intermediate_size, bias: $mlp_bias}
    router:
      top_k: $num_experts_per_tok
      scoring:
        match: $scoring_func
        cases: {sqrtsoftplus: sqrt_softplus, sigmoid: sigmoid}
      renormalize: true
      scale: $routed_scaling_factor
      match: $mlp_layer_types[$layer]
      cases:
        hash_moe: {table_rows: $vocab_size}
        moe: {choice_bias: buffer}

weights:
  safetensors:
    prefix: ["", model]
    embedding: [embed, embed_tokens]
    final_norm: norm
    head: [/head, /lm_head]
    layer:
      prefix: layers.{layer}
      mixer:
        norm: [attn_norm, input_layernorm]
        compressed_attention:
          prefix: [attn, self_attn]
          q_latent: [wq_a, q_a_proj]
          q_norm: [q_norm, q_a_norm]
          q: [wq_b, q_b_proj]
          kv: [wkv, kv_proj]
          kv_norm: [kv_norm, norm]
          sinks: [attn_sink, sinks]
          group_out: [wo_a, o_a_proj]
          out: [wo_b, o_b_proj]
          compressor:
            prefix: compressor
            kv: [wkv, kv_proj]
            pool_gate: [wgate, gate_proj]
            pool_bias: [ape, position_bias]
            norm: [norm, kv_norm]
          indexer:
            q: [indexer.wq_b, compressor.indexer.q_b_proj]
            weights: [indexer.weights_proj, compressor.indexer.scorer.weights_proj]
            kv: [indexer.compressor.wkv, compressor.indexer.kv_proj]
            pool_gate: [indexer.compressor.wgate, compressor.indexer.gate_proj]
            pool_bias: [indexer.compressor.ape, compressor.indexer.position_bias]
            norm: [indexer.compressor.norm, compressor.indexer.kv_norm]
      ffn:
        norm: [ffn_norm, post_attention_layernorm]
        moe:
          prefix: [ffn, mlp]
          router: gate
          choice_bias: [gate.bias, gate.e_score_correction_bias]
          token_experts: gate.tid2eid
          experts:  # one by one, or stacked
            - {prefix: "experts.{expert}", gate: w1, up: w3, down: w2}
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
          shared: {prefix: shared_experts, gate: [w1, gate_proj], up: [w3, up_proj], down: [w2, down_proj]}
    skip: [mtp.*, model.mtp.*]  # the draft head
  gguf:
    architecture: deepseek4
    own_head: true
    config:
      intermediate_size: $remove
      num_experts: $remove
      head_dim: $attention.key_length
      q_lora_rank: $attention.q_lora_rank
      o_groups: $attention.output_group_count
      o_lora_rank: $attention.output_lora_rank
      sliding_window: $attention.sliding_window
      compress_ratios: $attention.compress_ratios[$layer]
      index_n_heads: $attention.indexer.head_count
      index_head_dim: $attention.indexer.key_length
      index_topk: $attention.indexer.top_k
      hc_sinkhorn_iters: $hyper_connection.sinkhorn_iterations
      mlp_layer_types: hash_moe if $layer < ($hash_layer_count or 0) else moe
      scoring_func: sigmoid if $expert_gating_func == 2 else sqrtsoftplus
      swiglu_limit: at($swiglu_clamp_exp, 0)
      mlp_bias: $shapes['blk.0.ffn_down_shexp.bias'] != null
      _rope:  # only the compressed layers scale their positions
        rope_theta: $attention.compress_rope_freq_base
        partial_rotary_factor: $config.partial_rotary_factor
        cases: {yarn: {attention_factor: 1.0}}
      _rope_by_kind:
        main: {rope_type: default, rope_theta: $rope.freq_base, partial_rotary_factor: $config.partial_rotary_factor}
        compress: $config._rope
      rope_parameters: $config._rope_by_kind
    fixed:
      expert_gating_func: [2, 4]  # sigmoid, or the root of softplus
      swiglu_clamp_exp: [null, "repeat($config.swiglu_limit, $block_count)"]
      swiglu_clamp_shexp: $swiglu_clamp_exp
      embedding_length_out: $embedding_length * $config.hc_mult
    derived:
      rope_settings: $rope_parameters.compress
      rotary_width: int($head_dim * ($rope_settings.partial_rotary_factor if $rope_by_kind else $rope_share))
    metadata:
      attention.head_count_kv: 1
      attention.compress_ratios: 0 if $layer_types[$layer] == sliding_attention
        else 4 if $layer_types[$layer] == compressed_sparse_attention else 128
      attention.compress_rope_freq_base: $rope_settings.rope_theta if $rope_by_kind else $compress_rope_theta
      rope.freq_base: $rope_parameters.main.rope_theta or $rope_theta
      hash_layer_count: len(positions($mlp_layer_types, 'hash_moe'))
      leading_dense_block_count: null
      expert_gating_func: 2 if $scoring_func == sigmoid else 4
      expert_shared_count: 1
      expert_weights_norm: true
      swiglu_clamp_exp: repeat($swiglu_limit, $num_hidden_layers)
    cautions:
      $scoring_func == sqrtsoftplus: llama.cpp has no other scoring here
      $hc_mult == 4: llama.cpp has four streams here
      not $mlp_bias: llama.cpp has no biases in this MLP
    names:
      layer:
        mixer:
          compressed_attention:
            q_latent: attn_q_a
            q_norm: attn_q_a_norm
            q: attn_q_b
            kv: attn_kv
            kv_norm: attn_kv_a_norm
            sinks: attn_sinks
            group_out: attn_output_a
            out: attn_output_b
            compressor:
              kv: attn_compressor_kv
              pool_gate: attn_compressor_gate
              pool_bias:
                name: attn_compressor_ape
                shape: ["$sparse_block if $layer_types[$layer] == compressed_sparse_attention else $heavy_block", -1]
              norm: attn_compressor_norm
            indexer:
              q: indexer.attn_q_b
              weights: indexer.proj
              kv: indexer_compressor_kv
              pool_gate: indexer_compressor_gate
              pool_bias: {name: indexer_compressor_ape, shape: [$sparse_block, -1]}
              norm: indexer_compressor_norm
        ffn:
          token_experts: {name: ffn_gate_tid2eid, shape: [-1, $num_experts_per_tok]}

fuzz:
  values:
    compress_rates.compressed_sparse_attention: [4, 2, 3]
    compress_rates.heavily_compressed_attention: [20, 7, 32, 128]
    compress_rate_csa: [4, 2, 3, 9]
    compress_rate_hca: [5, 16, 24]
    compress_ratios: [4, 128, 0]
    compress_rope_theta: [50.0, 160000.0]
    qk_rope_head_dim: [4, 8, 6]
    num_hash_layers: [1, 0, 2]
  always: [compress_rates.compressed_sparse_attention, compress_rates.heavily_compressed_attention]  # it needs both
  assume:
    $rope_parameters.main.truncate != false and $rope_parameters.compress.truncate != false:
      transformers does not look for it under a kind
