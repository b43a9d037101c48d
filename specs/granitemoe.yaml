# Granite 3 MoE and PowerMoE: granite with experts in every layer.
spec_version: 1
model_type: granitemoe
architectures: [GraniteMoeForCausalLM]
extends: granite

config:
  defaults: {num_local_experts: 8, num_experts_per_tok: 2}

layer:
  ffn:
    block: moe
    experts: $num_local_experts
    width: $intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: true}

weights:
  safetensors:
    layer:
      ffn:
        router: [block_sparse_moe.router.layer, block_sparse_moe.router]
        experts:
          - {prefix: block_sparse_moe, gate+up: input_linear, down: output_linear}
          - {prefix: block_sparse_moe.experts, gate+up: gate_up_proj, down: down_proj}
  gguf:
    architecture: granitemoe
    config: {num_local_experts: $expert_count, num_experts_per_tok: $expert_used_count}
    fixed: {expert_count: $remove}
