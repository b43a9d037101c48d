# Experts chosen by sigmoid scores plus a balancing bias, from the best groups, beside shared experts.
# The first layers are dense.
spec_version: 1
extends: experts

config:
  defaults: {n_shared_experts: 1, n_group: 1, topk_group: 1, routed_scaling_factor: 1.0, norm_topk_prob: true,
             first_k_dense_replace: 1, num_nextn_predict_layers: 0}
  aliases: {num_experts: [n_routed_experts, num_local_experts], num_nextn_predict_layers: num_mtp_layers}
  derived: {sparse: $layer >= $first_k_dense_replace}

layer:
  ffn:
    match: $sparse
    cases:
      true:
        router:
          scoring: sigmoid
          choice_bias: buffer
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          scale: $routed_scaling_factor
        shared: {width: $moe_intermediate_size * $n_shared_experts}

weights:
  safetensors:
    layer:
      ffn: {choice_bias: mlp.gate.e_score_correction_bias}
    draft_layers: $num_nextn_predict_layers
