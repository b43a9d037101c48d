# What llama.cpp expects of a type's configs, where transformers' defaults do not meet it. Types are in alphabetical order.
#
#   class:   the name under `architectures` in config.json, if it is not that of transformers' class.
#   always:  keys that every example has, such as those that the converter needs and transformers does not read.
#   usual:   values for the usual config, from which examples differ. The word `default` leaves a key out.
#
# A value may be an expression, as in a spec's `fuzz.values`.

afmoe: {always: {score_func: sigmoid, route_norm: true}, usual: {mup_enabled: true}}
bamba: {usual: {attn_layer_indices: [1, 3], mamba_expand: 2, mamba_n_heads: 2}}
beam: {usual: {layer_types: [sliding_attention, full_attention], sliding_window: 4}}
bitnet: {usual: {tie_word_embeddings: true}}
cohere2: {always: {rotary_pct: 1.0}}
deepseek_v3: {always: {scoring_func: sigmoid}}
deepseek_v32: {always: {scoring_func: sigmoid}}
dots1: {always: {scoring_func: sigmoid}, usual: {num_key_value_heads: $num_attention_heads}}
exaone_moe: {always: {scoring_func: sigmoid}}
falcon: {usual: {num_kv_heads: 1}}
falcon_h1: {always: {head_dim: $hidden_size // $num_attention_heads}}
flint: {always: {no_rope_layer_indices: []}}
gemma2: {usual: {head_dim: 16, query_pre_attn_scalar: $head_dim}}
gemma3: &gemma3 {usual: {head_dim: 16, query_pre_attn_scalar: $head_dim, num_hidden_layers: 6}}
gemma3_text: *gemma3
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
glm_moe_dsa: {always: {scoring_func: sigmoid}}
glm_ocr: {usual: {head_dim: 16, rope_parameters: {partial_rotary_factor: 1.0, mrope_section: [$head_dim // 2 - 1, 1, 0]}}}
gpt2: {always: {n_ctx: 1024}}
ministral3:
  usual:
    rope_parameters: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, mscale: 1.0, mscale_all_dim: 1.0,
                      llama_4_scaling_beta: 0.1}
mpt: {class: MPTForCausalLM}
phi: {usual: {num_key_value_heads: $num_attention_heads, intermediate_size: 4 * $hidden_size}}
qwen3_moe: {usual: {norm_topk_prob: true}}
