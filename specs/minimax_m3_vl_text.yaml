# MiniMax M3's text model: in some layers, each key head sees only the blocks of keys that an indexer picks.
spec_version: 1
model_type: minimax_m3_vl_text
architectures: [MiniMaxM3VLForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/gguf_routing, parts/gguf_partial_rope]

config:
  defaults: {num_key_value_heads: 4, head_dim: 128, max_position_embeddings: 524288, rope_theta: 5000000.0,
             num_local_experts: 128, num_experts_per_tok: 4, routed_scaling_factor: 2.0,
             dense_intermediate_size: 12288, shared_intermediate_size: 3072, swiglu_alpha: 1.702, swiglu_limit: 7.0,
             index_n_heads: 4, index_head_dim: 128, index_block_size: 128, index_topk_blocks: 16, index_local_blocks: 1,
             moe_layer_freq: null, sparse_attention_config.sparse_attention_freq: null}
  aliases:  # published configs have the nested spellings
    num_local_experts: num_experts
    index_n_heads: sparse_attention_config.sparse_num_index_heads
    index_head_dim: sparse_attention_config.sparse_index_dim
    index_block_size: sparse_attention_config.sparse_block_size
    index_topk_blocks: sparse_attention_config.sparse_topk_blocks
    index_local_blocks: sparse_attention_config.sparse_local_block
  derived:
    indexed_layers: $sparse_attention_config.sparse_attention_freq
  per_layer:
    layer_types: indexed_attention if $indexed_layers and $indexed_layers[$layer] else full_attention
    mlp_layer_types: dense if $moe_layer_freq and not $moe_layer_freq[$layer] else sparse

norm: {zero_centered: true}

layer:
  mixer:
    bias: false
    rope: {partial: true}
    match: $layer_types[$layer]
    cases:
      full_attention: {}
      indexed_attention | minimax_m3_sparse:
        select:
          budget: $index_topk_blocks
          heads: $index_n_heads
          head_dim: $index_head_dim
          scoring: per_head
          q_norm: true
          k_norm: true
          rope: true
          blocks: {size: $index_block_size, local: $index_local_blocks, counted: true}
  ffn:
    bias: false
    activation: &clamped {function: silu, slope: $swiglu_alpha, limit: $swiglu_limit, offset: 1}
    match: $mlp_layer_types[$layer]
    cases:
      dense: {width: $dense_intermediate_size}
      sparse:
        block: moe
        experts: $num_local_experts
        width: $intermediate_size
        activation: *clamped
        router: {top_k: $num_experts_per_tok, scoring: sigmoid, choice_bias: buffer, renormalize: true,
                 scale: $routed_scaling_factor}
        shared: {width: $shared_intermediate_size}

weights:
  safetensors:  # each tensor has transformers' name, and its maker's
    layer:
      mixer:
        index_q: [self_attn.indexer.q_proj, self_attn.index_q_proj]
        index_k: [self_attn.indexer.k_proj, self_attn.index_k_proj]
        index_q_norm: [self_attn.indexer.q_norm, self_attn.index_q_norm]
        index_k_norm: [self_attn.indexer.k_norm, self_attn.index_k_norm]
      ffn:
        gated_mlp:
          - {prefix: mlp, gate+up: gate_up_proj, down: down_proj}
          - {prefix: mlp, gate: gate_proj, up: up_proj, down: down_proj}
        moe:
          prefix: [mlp, block_sparse_moe]
          router: gate
          choice_bias: [gate.e_score_correction_bias, e_score_correction_bias]
          experts:
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
            - {prefix: "experts.{expert}", gate: w1, up: w3, down: w2}
          shared:
            - {prefix: shared_experts, gate+up: gate_up_proj, down: down_proj}
            - {prefix: shared_experts, gate: gate_proj, up: up_proj, down: down_proj}
    skip: ["*.rotary_emb.inv_freq", "mtp.*", "*.mtp.*"]
  gguf:
    architecture: minimax-m3
    own_head: true
    config:
      intermediate_size: $expert_feed_forward_length
      dense_intermediate_size: $feed_forward_length
      shared_intermediate_size: $expert_feed_forward_length * $expert_shared_count
      layer_types: indexed_attention if (at($attention.indexer.types, $layer) if $attention.indexer.types
        else $layer >= $config.first_k_dense_replace) else full_attention
      index_n_heads: $attention.indexer.head_count
      index_head_dim: $attention.indexer.key_length
      index_topk_blocks: $attention.indexer.top_k
      index_block_size: $attention.indexer.block_size
      index_local_blocks: $attention.indexer.local_blocks
    fixed: {expert_weights_norm: true}
    metadata:
      feed_forward_length: $dense_intermediate_size
      expert_shared_count: max($shared_intermediate_size // $intermediate_size, 1)
      expert_weights_norm: true
      attention.indexer.types: $layer_types[$layer] != full_attention
    cautions: $remove
    names:
      stored_as: {final_norm: one_plus}
      layer:
        mixer:
          permuted: $remove
          index_q: indexer.q_proj
          index_k: indexer.k_proj
          index_q_norm: indexer.q_norm
          index_k_norm: indexer.k_norm
          stored_as: {norm | q_norm | k_norm | index_q_norm | index_k_norm: one_plus}
        ffn: {stored_as: {norm: one_plus}}

fuzz:
  always: [index_n_heads, index_block_size, index_topk_blocks, num_key_value_heads]
  values:
    index_n_heads: [$num_key_value_heads]
    index_topk_blocks: [3, 2, 5, 1]
    output_router_logits: [false]  # transformers fails on it where every layer is dense
