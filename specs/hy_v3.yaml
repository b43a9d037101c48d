# Hy3: balanced experts with no groups, and a norm on queries and keys.
spec_version: 1
model_type: hy_v3
architectures: [HYV3ForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/balanced_experts, parts/mlp_layer_types, parts/gguf_routing]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 131072,
             rope_theta: 11158840.0, num_experts: 192, num_experts_per_tok: 8, moe_intermediate_size: 1536,
             router_scaling_factor: 2.826}
  aliases: {n_shared_experts: num_shared_experts}
  derived: {first_k_dense_replace: 1}

layer:
  ffn:
    match: $sparse
    cases:
      true:
        router: {groups: null, renormalize: true, scale: $router_scaling_factor}
        shared: {bias: $mlp_bias}

weights:
  safetensors:
    layer:
      ffn:
        router: [mlp.router.gate, mlp.gate]
        choice_bias: [mlp.expert_bias, mlp.e_score_correction_bias]
        shared: {prefix: [mlp.shared_mlp, mlp.shared_experts]}
  gguf:
    architecture: hy_v3
    config:
      mlp_layer_types: sparse if $shapes['blk.{layer}.ffn_gate_inp.weight'] else dense
      n_shared_experts: ($expert_shared_feed_forward_length or 0) // $expert_feed_forward_length or 1
      router_scaling_factor: $expert_weights_scale or 1.0
      mlp_bias: $shapes['blk.*.ffn_down*.bias'] != null
    fixed: {expert_weights_norm: true}
    metadata:
      leading_dense_block_count: null
      expert_weights_norm: true
      expert_shared_feed_forward_length: $moe_intermediate_size * $n_shared_experts
    cautions:
      not $mlp_bias: llama.cpp has no biases in this MLP
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {choice_bias: [{name: exp_probs_b, bare: true}, exp_probs_b.bias]}
