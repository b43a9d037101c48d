# GLM-5: the mathematics of deepseek_v32, where a layer may see the tokens that an earlier layer's indexer picked.
spec_version: 1
model_type: glm_moe_dsa
architectures: [GlmMoeDsaForCausalLM]
extends: deepseek_v32

config:
  defaults: {q_lora_rank: 2048, qk_nope_head_dim: 192, v_head_dim: 256, rms_norm_eps: 1e-5,
             max_position_embeddings: 202752, n_group: 1, topk_group: 1, index_n_heads: 32,
             index_topk_pattern: null, index_topk_freq: 1, index_skip_topk_offset: 2}
  derived:
    patterned_reuse: $index_topk_pattern[$layer] in [S, shared]  # letters for full and shared, as in FSSF, or a list
    periodic_reuse: max($layer - $index_skip_topk_offset + 1, 0) % max($index_topk_freq, 1) != 0
  per_layer:
    indexer_types: shared if ($patterned_reuse if $index_topk_pattern else $periodic_reuse) else full

layer:
  mixer:
    select:
      rope: {layout: interleaved}
      reuse: $indexer_types[$layer] == shared

weights:
  gguf:
    architecture: glm-dsa
    config:
      # A file with no list is GLM-5.2's if its context is a million tokens, as in llama.cpp.
      indexer_types: full if (at($attention.indexer.types, $layer) if $attention.indexer.types
        else $context_length < 1048576 or $layer < 2 or $layer % 4 == 2) else shared
    metadata:
      attention.indexer.types: $indexer_types[$layer] != shared
    names: {skip: [blk.*.indexer.*]}  # some files have an indexer in the layers that share one

fuzz:
  values: {index_topk_pattern: [FSFSS, FFSSF, [full, shared, shared, full, shared]]}
