# LFM2-8B-A1B and its relatives: lfm2 with experts after the first layers.
spec_version: 1
model_type: lfm2_moe
architectures: [Lfm2MoeForCausalLM]
extends: [lfm2, parts/experts, parts/gguf_experts]

config:
  required: [intermediate_size, num_attention_heads, layer_types]
  defaults: {num_dense_layers: 2, num_experts: 32, num_experts_per_tok: 4, moe_intermediate_size: 1792,
             use_expert_bias: true, norm_topk_prob: true, routed_scaling_factor: 1.0}
  per_layer: $remove
  derived: {sparse: $layer >= $num_dense_layers}

layer:
  ffn:
    width: $intermediate_size
    match: $sparse
    cases:
      true:
        router:
          scoring: sigmoid
          choice_bias: buffer if $use_expert_bias else false
          eps: 1e-6
          scale: $routed_scaling_factor

weights:
  safetensors:
    layer:
      ffn:
        router: feed_forward.gate
        choice_bias: feed_forward.expert_bias
        experts:  # one by one, or stacked
          - {prefix: "feed_forward.experts.{expert}", gate: w1, up: w3, down: w2}
          - {prefix: feed_forward.experts, gate+up: gate_up_proj, down: down_proj}
  gguf:
    architecture: lfm2moe
    config:
      num_dense_layers: $leading_dense_block_count or 0
      use_expert_bias: $shapes['blk.*.exp_probs_b.bias'] != null
    fixed: {expert_gating_func: 2}  # sigmoid
    metadata: {feed_forward_length: $intermediate_size, expert_gating_func: 2}
    cautions:
      not $attention_bias: $remove
      $use_expert_bias or not $sparse: llama.cpp needs the experts' balancing bias here
  mlx:
    layer:
      ffn: {gate: feed_forward.gate_proj, up: feed_forward.up_proj, down: feed_forward.down_proj}
