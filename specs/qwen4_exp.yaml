# Qwen3.8-Flash-Next: the mathematics of qwen4_moe. Its config has no defaults for the indexer.
spec_version: 1
model_type: [qwen4_exp, qwen4_exp_text]
architectures: [Qwen4ExpForConditionalGeneration, Qwen4ExpForCausalLM]
extends: [qwen4_moe, parts/gguf_delta_net, parts/gguf_experts]

config:
  defaults: {indexer_n_heads: null, indexer_head_dim: null, indexer_budget: null, indexer_compress_ratio: null}

weights:
  gguf:
    architecture: qwen4exp
    config:
      norm_topk_prob: true
      output_gate_type: sigmoid
      hc_count: $hyper_connection.count
      hc_lowrank: $hyper_connection.low_rank
      indexer_n_heads: $attention.indexer.head_count
      indexer_head_dim: $attention.indexer.key_length
      indexer_budget: $attention.indexer.top_k
      # The converter may write only zeros, and the published model has 4.
      indexer_compress_ratio: max($attention.compress_ratios or [0]) or 4
      ple_layer_ids: ([$ple.layers[0] + 1] if $ple.layers else [])
      ngram_size: $ple.ngram_size or 3
      heads_per_ngram: $ple.heads_per_ngram or 1
      ple_conv_kernel_size: $ple.conv_kernel or 1
      ple_embed_dim: ($embedding_length_per_layer_input or 1) * ($config.ngram_size - 1) * $config.heads_per_ngram
      ngram_vocab_size_base: at($ple.head_vocab_sizes, 0) or 1
      make_ngram_vocab_size_divisible_by: ($shapes['per_layer_token_embd.weight'] or [1])[0]
      eos_token_id: $ple.eos_token_id or 0
    fixed:
      ple.layers: ([[$ple.layers[0]]])  # one table only
    inert: {ple.image_token_id: for images only}
    integers: [ple.layer_multipliers, ple.head_vocab_sizes, ple.head_offsets]
    folded: [ngram_vocab_size_base, make_ngram_vocab_size_divisible_by]  # the table and its ranges record them
    metadata:
      attention.compress_ratios: 0 if $layer_types[$layer] == linear_attention else $indexer_compress_ratio
      ple.layers: ([$ple_layer_ids[0] - 1] if $ple_layer_ids else null)
      ple.eos_token_id: at($eos_token_id, 0)
      embedding_length_per_layer_input: $ple_embed_dim // (($ngram_size - 1) * $heads_per_ngram)
        if $ple_layer_ids else null
    constraints:
      len($ple_layer_ids) <= 1: a file has room for one table of n-grams
    cautions:
      $indexer_compress_ratio != 1: llama.cpp needs blocks of several keys here
      $layer + 1 not in $ple_layer_ids or $layer_types[$layer] == linear_attention and $ple_embed_dim == $hidden_size:
        llama.cpp needs n-grams as wide as the model, before a DeltaNet
    names:
      residual: {norm: output_hc_norm, down: output_hc_down, up: output_hc_up, stored_as: {norm: one_plus}}
      layer:
        ngrams:
          table: /per_layer_token_embd
          multipliers: {name: /ple.layer_multipliers, bare: true}
          sizes: {name: /ple.head_vocab_sizes, bare: true}
          offsets: {name: /ple.head_offsets, bare: true}
          k: ple_key
          v: ple_value
          q_norm: ple_norm_query
          k_norm: ple_norm_key
          conv_norm: ple_norm_conv
          conv: ple_conv1d
          stored_as: {q_norm | k_norm | conv_norm: one_plus}
        mixer:
          residual: {norm: hc_attn_norm, down+write: hc_attn_down_inject, down: hc_attn_down, write: hc_attn_inject,
                     up: hc_attn_up, stored_as: {norm: one_plus}}
          attention:
            index_q: indexer.q_proj
            index_k: indexer.k_proj
            index_q_norm: indexer.q_norm
            index_k_norm: indexer.k_norm
            stored_as: {index_q_norm | index_k_norm: one_plus}
        ffn:
          residual: {norm: hc_ffn_norm, down+write: hc_ffn_down_inject, down: hc_ffn_down, write: hc_ffn_inject,
                     up: hc_ffn_up, stored_as: {norm: one_plus}}
      draft: $remove

fuzz:
  always: [ngram_vocab_size_base, eos_token_id, indexer_n_heads, indexer_kv_heads, indexer_head_dim, indexer_budget,
           indexer_compress_ratio]
