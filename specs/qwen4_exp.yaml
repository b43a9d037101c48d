# Qwen3.8-Flash-Next: the mathematics of qwen4_moe. Its config has no defaults for the indexer.
spec_version: 1
model_type: [qwen4_exp, qwen4_exp_text]
architectures: [Qwen4ExpForConditionalGeneration, Qwen4ExpForCausalLM]
extends: qwen4_moe

config:
  defaults: {indexer_n_heads: null, indexer_head_dim: null, indexer_budget: null, indexer_compress_ratio: null}

fuzz:
  always: [ngram_vocab_size_base, eos_token_id, indexer_n_heads, indexer_kv_heads, indexer_head_dim, indexer_budget,
           indexer_compress_ratio]
