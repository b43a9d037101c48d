# Qwen4 with a mixture of experts. Before some layers, hashed n-gram embeddings are added to every stream.
spec_version: 1
model_type: [qwen4_moe, qwen4_moe_text]
architectures: [Qwen4MoeForConditionalGeneration, Qwen4MoeForCausalLM]
extends: qwen4

config:
  defaults: {num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 512, norm_topk_prob: true,
             shared_expert_intermediate_size: 512, indexer_n_heads: 4,
             ngram_size: 3, heads_per_ngram: 8, ngram_vocab_size_base: 20000000,
             make_ngram_vocab_size_divisible_by: 128, ple_conv_kernel_size: 4, eos_token_id: null}
  if_null: {ple_layer_ids: [], ple_embed_dim: $hidden_size}
  constraints:
    not $ple_layer_ids or $eos_token_id not in [null, []]: n-grams need the token that ends a document
    not $ple_layer_ids or 1 <= min($ple_layer_ids) <= max($ple_layer_ids) <= $num_hidden_layers:
      these layers are numbered from 1

layer:
  ngrams:
    match: $layer + 1 in $ple_layer_ids
    cases:
      true:
        block: ngram_embedding
        direct: true
        table:
          longest: $ngram_size
          heads: $heads_per_ngram
          width: $ple_embed_dim
          buckets: $ngram_vocab_size_base
          pad_to: $make_ngram_vocab_size_divisible_by
          boundary: $eos_token_id if is_number($eos_token_id) else $eos_token_id[0]
        conv_taps: $ple_conv_kernel_size
        conv_dilation: $ngram_size
      false: null
  mixer: {}
  ffn:
    block: moe
    experts: $num_experts
    width: $moe_intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: $norm_topk_prob}
    shared: {width: $shared_expert_intermediate_size, output_gate: true}

weights:
  safetensors:
    layer:
      ngrams:
        prefix: ple
        table: ["ple_embedding.ngram_embedding.shard_{shard}", ple_embedding.ngram_embedding]
        multipliers: ple_embedding.layer_multipliers
        sizes: ple_embedding.ngram_heads_vocab_sizes
        offsets: ple_embedding.ngram_heads_offsets
        k: key_proj
        v: value_proj
        q_norm: norm_query
        k_norm: norm_key
        conv_norm: norm_conv
        conv: conv1d
      ffn:
        router: mlp.gate
        experts:  # stacked, or one by one
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
          - {prefix: "mlp.experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
        shared: {prefix: mlp.shared_expert, gate: gate_proj, up: up_proj, down: down_proj}
        shared_gate: mlp.shared_expert_gate

fuzz:
  values:
    ple_layer_ids: [[1], [2], [1, 2], [3, 1], [], null]
    eos_token_id: [2, 0, [5, 1]]
    split_ngram_parts: [3, 1, 12]
  always: [ngram_vocab_size_base, eos_token_id]
