# How the makers' checkpoints differ from those that transformers saves, where llama.cpp's converter takes only theirs.
#
#   keys:        values for config.json. An expression reads the spec's keys, and gives a list if it reads `$layer`.
#                Null removes a key. With no `model_type`, the converter reads the config without transformers.
#   names:       the first pattern that a tensor's name has is replaced. Several replacements share its rows equally,
#                and none drop it. `{expert}` takes a stack apart.
#   transposed:  a pattern of the tensors that are stored transposed.
#   mxfp4:       a pattern of those that are stored in that format.

bailing_hybrid:
  keys:
    model_type: null
    no_kda_lora: true
    gated_attention_proj_granularity_type: head_wise
    score_function: sigmoid
    head_dim: $linear_head_dim
    short_conv_kernel_size: $linear_conv_kernel_dim
    num_experts: $num_experts
    num_shared_experts: $n_shared_experts
    n_group: $n_group
    norm_topk_prob: $norm_topk_prob
    moe_shared_expert_intermediate_size: $moe_intermediate_size
    first_k_dense_replace: len(positions($mlp_layer_types, 'dense'))
    expert_swiglu_limit_list: $expert_swiglu_limit_list
    share_expert_swiglu_limit_list: $share_expert_swiglu_limit_list
cohere2_moe:
  keys:
    prefix_dense_intermediate_size: $prefix_dense_intermediate_size
deepseek_v4:
  keys:
    model_type: null
    rope_parameters: null
    rope_theta: $rope_parameters.main.rope_theta or $rope_theta
    compress_rope_theta: $rope_parameters.compress.rope_theta if $rope_by_kind else $compress_rope_theta
    rope_scaling: $rope_parameters.compress if $rope_parameters.compress.rope_type != default else null
    qk_rope_head_dim: int($head_dim * ($rope_parameters.main.partial_rotary_factor or $rope_share))
    num_hash_layers: len(positions($mlp_layer_types, 'hash_moe'))
    compress_ratios: 0 if $layer_types[$layer] == sliding_attention else 4 if $layer_types[$layer] == compressed_sparse_attention
      else 128
  names:
    ^model\.embed_tokens: embed
    ^model\.hc_head\.hc: hc_head
    ^model\.(.*attn)\.norm: \1.kv_norm
    ^model\.: ''
  mxfp4: \.experts\.
exaone:
  keys:
    model_type: null
    activation_function: $hidden_act
flint:
  keys:
    router_score_function: sigmoid
    no_rope_layer_indices: positions($layer_types, 'full_attention')
glm5_next:
  keys:
    scoring_func: sigmoid
    mla_use_nope: true
    first_k_dense_replace: len(positions($mlp_layer_types, 'dense'))
    linear_attn_config.num_heads: $linear_attn_config.num_heads
    linear_attn_config.head_dim: $linear_attn_config.head_dim
    linear_attn_config.short_conv_kernel_size: $linear_attn_config.short_conv_kernel_size
    linear_attn_config.gate_lower_bound: $linear_attn_config.gate_lower_bound
gpt-sw3: &gpt2
  keys:
    n_ctx: $max_position_embeddings
gpt2: *gpt2
gpt_neox:
  keys:
    model_type: null
    rotary_pct: $rope_parameters.partial_rotary_factor or $rotary_pct
granitemoehybrid:
  keys:
    layer_types: attention if $layer_types[$layer] in [attention, full_attention] else mamba
hunyuan_v1_moe:
  keys:
    moe_intermediate_size: repeat($intermediate_size, $num_hidden_layers)
    moe_topk: at($num_experts_per_tok, $layer)
    num_experts_per_tok: null
    num_shared_expert: [1]
hy_v4:
  names:
    hc_pre\.hc_head: hc_head
    hc_pre\.(hc_\w+_layer): \1.hc_pre
    (mlp|experts)\.linear_gate: \1.gate_proj
kimi_linear:
  keys:
    moe_router_activation_func: sigmoid
    first_k_dense_replace: len(positions($mlp_layer_types, 'dense'))
    linear_attn_config.head_dim: $linear_attn_config.head_dim
    linear_attn_config.short_conv_kernel_size: $linear_attn_config.short_conv_kernel_size
    linear_attn_config.full_attn_layers: $layer + 1 if $layer_types[$layer] == full_attention else 0
    linear_attn_config.kda_layers: $layer + 1 if $layer_types[$layer] == linear_attention else 0
    head_dim: null
  names:
    block_sparse_moe\.(\w+_proj): mlp.\1
mimo_v2_flash:
  keys:
    topk_method: noaux_tc
    swa_head_dim: $head_dim
    swa_v_head_dim: $v_head_dim
    swa_num_attention_heads: $num_attention_heads
    swa_num_key_value_heads: 2 * $num_key_value_heads
    hybrid_layer_pattern: int($layer_types[$layer] == sliding_attention)
    layernorm_epsilon: $rms_norm_eps
    rope_parameters.partial_rotary_factor: $rope_parameters.full_attention.partial_rotary_factor or 0.334
minimax:
  keys:
    rotary_dim: $head_dim
    layernorm_full_attention_alpha: $full_attn_alpha_factor
    layernorm_full_attention_beta: $full_attn_beta_factor
    layernorm_linear_attention_alpha: $linear_attn_alpha_factor
    layernorm_linear_attention_beta: $linear_attn_beta_factor
    layernorm_mlp_alpha: $mlp_alpha_factor
    layernorm_mlp_beta: $mlp_beta_factor
  names:
    _decay$|slope_rate$: []
minimax_m2:
  keys:
    scoring_func: sigmoid
    rotary_dim: int($head_dim * ($rope_parameters.partial_rotary_factor or 1))
minimax_m3_vl_text:
  keys:
    scoring_func: sigmoid
    rotary_dim: int($head_dim * ($rope_parameters.partial_rotary_factor or 1))
    n_shared_experts: $shared_intermediate_size // $intermediate_size
    moe_layer_freq: int($mlp_layer_types[$layer] == sparse)
    sparse_attention_config.sparse_attention_freq: int($layer_types[$layer] != full_attention)
    sparse_attention_config.sparse_num_index_heads: $index_n_heads
    sparse_attention_config.sparse_index_dim: $index_head_dim
    sparse_attention_config.sparse_topk_blocks: $index_topk_blocks
    sparse_attention_config.sparse_block_size: $index_block_size
    sparse_attention_config.sparse_local_block: $index_local_blocks
  names:
    mlp.experts.gate_up_proj: ['block_sparse_moe.experts.{expert}.w1.weight', 'block_sparse_moe.experts.{expert}.w3.weight']
    mlp.experts.down_proj: block_sparse_moe.experts.{expert}.w2.weight
    mlp.shared_experts.gate_up: [block_sparse_moe.shared_experts.gate, block_sparse_moe.shared_experts.up]
    mlp.gate_up: [mlp.gate, mlp.up]
    mlp.gate.e_score: block_sparse_moe.e_score
    mlp\.(gate|shared_experts)\.: block_sparse_moe.\1.
    indexer\.: index_
nemotron_h:
  keys:
    mamba_d_head: $mamba_head_dim
phimoe:
  keys:
    original_max_position_embeddings: $rope_parameters.original_max_position_embeddings or $max_position_embeddings
qwen3_vl_moe:
  transposed: experts\.
qwen4_exp: &qwen4_exp
  keys:
    partial_rotary_factor: $rope_parameters.partial_rotary_factor or 1.0
qwen4_exp_text: *qwen4_exp
sarvam_moe:
  keys:
    model_type: null
    score_function: sigmoid
    num_shared_experts: $n_shared_experts
    num_experts: $num_experts
