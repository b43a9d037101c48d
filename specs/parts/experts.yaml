# Experts in place of the MLP in every layer where `sparse` holds, with the commonest names for their tensors.
spec_version: 1

config:
  defaults: {num_experts: 8, num_experts_per_tok: 2, moe_intermediate_size: 1408, norm_topk_prob: false}
  derived: {sparse: true}

layer:
  ffn:
    match: $sparse
    cases:
      true:
        block: moe
        experts: $num_experts
        width: $moe_intermediate_size
        activation: $hidden_act
        router: {top_k: $num_experts_per_tok, renormalize: $norm_topk_prob}

weights:
  safetensors:
    layer:
      ffn:
        router: mlp.gate
        experts:  # one by one, or stacked
          - {prefix: "mlp.experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
        shared: {prefix: mlp.shared_experts, gate: gate_proj, up: up_proj, down: down_proj}
