# GLM-5.3-Flash: three layers of Kimi delta attention to each one of sparse latent attention, over several streams.
# Published checkpoints wrap the text model with a vision tower.
spec_version: 1
model_type: glm5_next
architectures: [Glm5NextForConditionalGeneration]
extends: [parts/channel_delta_names, parts/hyper_connections, parts/gguf, parts/gguf_expert_groups,
          parts/gguf_token_indexer, parts/gguf_channel_delta_net, parts/gguf_hyper_connections]

config:
  section: text_config
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: silu, swiglu_limit: 10.0, rms_norm_eps: 1e-5, max_position_embeddings: 1048576,
             linear_num_heads: 64, linear_head_dim: 128, linear_conv_kernel_dim: 4, linear_lower_bound: -5.0,
             linear_attn_config: null, linear_attn_config.num_heads: $linear_num_heads,
             linear_attn_config.head_dim: $linear_head_dim,
             linear_attn_config.short_conv_kernel_size: $linear_conv_kernel_dim,
             linear_attn_config.gate_lower_bound: $linear_lower_bound,
             linear_attn_config.safe_gate: $linear_attn_config != null,
             kv_lora_rank: 512, q_lora_rank: 1536, qk_nope_head_dim: 256, v_head_dim: 256, attention_bias: false,
             index_topk: 2048, index_n_heads: 32, index_head_dim: 128, index_kpool: 16,
             index_topk_pattern: null, index_topk_freq: 1, index_skip_topk_offset: 2,
             n_routed_experts: 288, num_experts_per_tok: 8, moe_intermediate_size: 2048, n_shared_experts: 1,
             n_group: 1, topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 2.5, num_nextn_predict_layers: 1}
  aliases: {n_routed_experts: num_local_experts}
  if_null: {outer.tie_word_embeddings: $tie_word_embeddings}
  per_layer:
    layer_types: indexed_attention if $layer % 4 == 3 else linear_attention
    mlp_layer_types: dense if $layer < 3 else sparse
    indexer_types:
      match: $index_topk_pattern != null
      cases:
        true: shared if $index_topk_pattern[$layer] in [S, shared] else full
        false: shared if max($layer - $index_skip_topk_offset + 1, 0) % max($index_topk_freq, 1) else full
  fixed:
    qk_rope_head_dim: 0
    index_kpool_always_select_tail: true  # without it, the first tokens would see no key at all
  constraints:
    $index_topk % $index_kpool == 0: the indexer's budget must be whole blocks of keys

norm: {block: rms_norm, eps: $rms_norm_eps}

residual: {merge: mean}

layer:
  mixer:
    norm: before
    match: $layer_types[$layer]
    cases:
      linear_attention:
        block: channel_delta_net
        heads: $linear_attn_config.num_heads
        head_dim: $linear_attn_config.head_dim
        conv_taps: $linear_attn_config.short_conv_kernel_size
        activation: $hidden_act
        decay_rank: $linear_attn_config.head_dim
        gate_rank: $linear_attn_config.head_dim
        log_decay_floor:
          -5.0 if $linear_attn_config.gate_lower_bound == null and $linear_attn_config.safe_gate
          else $linear_attn_config.gate_lower_bound
      indexed_attention | full_attention:
        block: latent_attention
        heads: $num_attention_heads
        kv_rank: $kv_lora_rank
        q_rank: $q_lora_rank
        key_dim: $qk_nope_head_dim
        rope_dim: 0
        value_dim: $v_head_dim
        bias: $attention_bias
        select:
          reuse: $indexer_types[$layer] == shared
          budget: $index_topk
          heads: $index_n_heads
          head_dim: $index_head_dim
          k_norm: {block: layer_norm, eps: 1e-6}
          blocks: {size: $index_kpool, pool: gated}
  ffn:
    norm: before
    match: $mlp_layer_types[$layer]
    cases:
      dense: {block: gated_mlp, width: $intermediate_size, activation: {function: $hidden_act, limit: $swiglu_limit}}
      sparse:
        block: moe
        experts: $n_routed_experts
        width: $moe_intermediate_size
        activation: {function: silu, limit: $swiglu_limit}
        router:
          top_k: $num_experts_per_tok
          scoring: sigmoid
          choice_bias: buffer
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          renormalize: $norm_topk_prob
          scale: $routed_scaling_factor
        shared:
          width: $moe_intermediate_size * $n_shared_experts
          activation: {function: $hidden_act, limit: $swiglu_limit}

head: {tied: $outer.tie_word_embeddings}

weights:
  safetensors:
    prefix: [model.language_model, model]
    layer:
      mixer:
        latent_attention:
          kv_latent: kv_a_proj_with_mqa
          index_q: indexer.wq_b
          index_k: indexer.wk
          index_k_norm: indexer.k_norm
          index_weights: indexer.weights_proj
          index_gate: indexer.index_kpool_compress_gate
          index_gate_bias: indexer.index_kpool_compress_ape
    skip: [model.visual.*]
    draft_layers: $num_nextn_predict_layers
  gguf:
    architecture: glm5-next
    own_head: true
    config:
      layer_types: indexed_attention if at($attention.head_count_kv, $layer) else linear_attention
      indexer_types: shared if $attention.indexer.types and not at($attention.indexer.types, $layer) else full
      index_kpool: $attention.indexer.kpool
      linear_lower_bound: $kda.gate_lower_bound or null
      hc_sinkhorn_iters: $hyper_connection.sinkhorn_iterations
      swiglu_limit: at($swiglu_clamp_exp, 0) or null
    fixed:
      attention.indexer.kpool_select_tail: true
      attention.layer_norm_epsilon: 1e-6
      swiglu_clamp_shexp: $swiglu_clamp_exp
    metadata:
      attention.indexer.types: $indexer_types[$layer] != shared
      attention.indexer.kpool_select_tail: true
      attention.layer_norm_epsilon: 1e-6
      kda.gate_lower_bound: $linear_attn_config.gate_lower_bound or (-5.0 if $linear_attn_config.safe_gate else null)
      swiglu_clamp_exp: $swiglu_limit
    cautions:
      $hc_mult == 4: llama.cpp has four streams here
      $index_kpool > 1: llama.cpp needs blocks of several keys here
    names:
      layer:
        mixer:
          channel_delta_net: {log_rate: {shape: [-1]}}
          latent_attention: {kv_latent: attn_kv_a_mqa, index_gate: indexer_compressor_gate,
                             index_gate_bias: indexer_compressor_ape}

fuzz:
  values:
    num_key_value_heads: [$num_attention_heads]  # transformers fails on any other count
    linear_attn_config: [{}]
    index_topk_pattern: [F, F, S]
  always: [num_key_value_heads, pad_token_id]
  assume:
    ? $layer_types[$layer] == linear_attention or $indexer_types[$layer] == full or
      ($layer > 0 and $layer_types[$layer - 1] != linear_attention and $indexer_types[$layer - 1] == full)
    : transformers passes an indexer's choice to the very next layer, and no further
