# What llama.cpp expects of a type's configs, where transformers' defaults do not meet it. Types are in alphabetical order.
#
#   class:   the name under `architectures` in config.json, if it is not that of transformers' class.
#   always:  keys that every example has, such as those that the converter needs and transformers does not read.
#   usual:   values for the usual config, from which examples differ. The word `default` leaves a key out.
#   flash_attention:  llama.cpp runs the type rightly only with that switched on, which rounds keys to 16 bits.
#
# A value may be an expression, as in a spec's `fuzz.values`.

afmoe: {always: {score_func: sigmoid, route_norm: true}, usual: {mup_enabled: true}}
bailing_hybrid:
  class: BailingMoeV3ForCausalLM
  always: {layer_group_size: 2, layer_types: [linear_attention, full_attention]}
  usual: {linear_num_heads: $num_attention_heads}
bamba: {usual: {attn_layer_indices: [1, 3], mamba_expand: 2, mamba_n_heads: 2}}
beam: {usual: {layer_types: [sliding_attention, full_attention], sliding_window: 4}}
bitnet: {usual: {tie_word_embeddings: true}}
cohere2: {always: {rotary_pct: 1.0}}
deepseek_v3: {always: {scoring_func: sigmoid}}
deepseek_v32: {always: {scoring_func: sigmoid}, usual: {index_head_dim: 64}}
deepseek_v4:
  always: {compress_rates.compressed_sparse_attention: 4, compress_rates.heavily_compressed_attention: 128}
  usual: {moe_intermediate_size: 32, head_dim: 32, index_head_dim: 64}
dots1: {always: {scoring_func: sigmoid}, usual: {num_key_value_heads: $num_attention_heads}}
exaone: {class: ExaoneForCausalLM}
exaone_moe: {always: {scoring_func: sigmoid}}
falcon: {usual: {num_kv_heads: 1}}
falcon_h1: {always: {head_dim: $hidden_size // $num_attention_heads}, usual: {mamba_norm_before_gate: false}}
gemma2: {usual: {head_dim: 16, query_pre_attn_scalar: $head_dim}}
gemma3: &gemma3 {usual: {head_dim: 16, query_pre_attn_scalar: $head_dim, num_hidden_layers: 6}}
gemma3_text: *gemma3
gemma3n_text:
  usual: {num_hidden_layers: 5, num_kv_shared_layers: 0, intermediate_size: 1024, activation_sparsity_pattern: [0.95],
          laurel_rank: 64, hidden_size_per_layer_input: 256, vocab_size_per_layer_input: $vocab_size}
gemma4: &gemma4
  usual:
    num_hidden_layers: 6
    layer_types: [sliding_attention, full_attention]
    num_kv_shared_layers: 2
    rope_parameters: null
gemma4_text: *gemma4
gemma4_unified: *gemma4
glm: {usual: {rms_norm_eps: 1.0e-5}}
glm4_moe_lite: {always: {scoring_func: sigmoid, first_k_dense_replace: 1}}
glm4v:
  usual: {rope_parameters: {partial_rotary_factor: 0.5, mrope_section: [$hidden_size // $num_attention_heads // 4 - 1, 1, 0]}}
glm5_next: {usual: {linear_num_heads: $num_attention_heads}}
glm_moe_dsa: {always: {scoring_func: sigmoid}, usual: {index_head_dim: 64}}
glm_ocr: {usual: {head_dim: 16, rope_parameters: {partial_rotary_factor: 1.0, mrope_section: [$head_dim // 2 - 1, 1, 0]}}}
granitemoehybrid: {usual: {layer_types: [mamba, attention], position_embedding_type: nope, mamba_n_heads: 2}}
hunyuan_v1_moe: {usual: {num_experts: 4, num_experts_per_tok: 2, rope_parameters: null}}
inkling2_text: {usual: {layer_types: [hybrid_sliding, hybrid], unpadded_vocab_size: $vocab_size}}
kimi_linear: {usual: {layer_types: [linear_attention, full_attention], linear_num_heads: $num_attention_heads}}
laguna:
  usual: {layer_types: [full_attention, sliding_attention, sliding_attention, sliding_attention], sliding_window: 4}
lfm2: {usual: {layer_types: [conv, full_attention]}}
lfm2_moe: {usual: {layer_types: [conv, full_attention]}}
lfm3: {usual: {layer_types: [conv, sliding_attention, full_attention], sliding_window: 4}}
llama4: {usual: {floor_scale: default, attention_chunk_size: default}}
llama4_text: {usual: {floor_scale: default, attention_chunk_size: default}}
minicpm3: {usual: {scale_emb: 12, scale_depth: 1.4, dim_model_base: 256}}
minimax:
  class: MiniMaxText01ForCausalLM
  usual:
    num_hidden_layers: 8
    layer_types: [&linear linear_attention, *linear, *linear, *linear, *linear, *linear, *linear, full_attention]
minimax_m3_vl_text:
  class: MiniMaxM3SparseForCausalLM
  flash_attention: true
  usual:
    layer_types: [full_attention, indexed_attention, indexed_attention, indexed_attention]
    mlp_layer_types: [dense, sparse, sparse, sparse]
ministral3:
  usual:
    rope_parameters: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, mscale: 1.0, mscale_all_dim: 1.0,
                      llama_4_scaling_beta: 0.1}
mistral4:
  class: Mistral3ForConditionalGeneration
  usual:
    rope_parameters: {rope_type: yarn, factor: 4.0, rope_theta: 10000.0, original_max_position_embeddings: 64,
                      mscale: 1.0, mscale_all_dim: 1.0, llama_4_scaling_beta: 0.1}
mpt: {class: MPTForCausalLM}
nemotron_h: {usual: {layers_block_type: [linear_attention, moe, full_attention, moe]}}
olmoe: {usual: {num_key_value_heads: $num_attention_heads}}
param2moe: {class: Param2MoEForCausalLM}
phi: {usual: {num_key_value_heads: $num_attention_heads, intermediate_size: 4 * $hidden_size}}
phimoe: {class: PhiMoEForCausalLM, usual: {attention_bias: true, lm_head_bias: true}}
qwen3_5: &qwen3_5
  usual:
    linear_key_head_dim: 8
    linear_value_head_dim: $linear_key_head_dim
    head_dim: 16
    rope_parameters: &sections {rope_type: default, partial_rotary_factor: 0.5, mrope_section: [2, 1, 1]}
qwen3_5_moe: *qwen3_5
qwen3_5_moe_text: *qwen3_5
qwen3_5_text: *qwen3_5
qwen3_moe: {usual: {norm_topk_prob: true}}
qwen3_next: {usual: {linear_key_head_dim: 8, linear_value_head_dim: $linear_key_head_dim}}
qwen3_vl: &qwen3_vl {usual: {head_dim: 16, rope_parameters: {rope_type: default, mrope_section: [4, 2, 2]}}}
qwen3_vl_moe: *qwen3_vl
qwen4_exp: &qwen4_exp
  usual: {linear_key_head_dim: 8, linear_value_head_dim: $linear_key_head_dim, output_gate_type: sigmoid,
          ple_layer_ids: [2], indexer_compress_ratio: 4, indexer_budget: 8, head_dim: 16, rope_parameters: *sections}
qwen4_exp_text: *qwen4_exp
sarvam_mla: {class: SarvamMLAForCausalLM}
sarvam_moe: {class: SarvamMoEForCausalLM}
solar_open: {always: {partial_rotary_factor: 1.0}}
