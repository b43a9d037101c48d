# Granite 3 MoE and PowerMoE: experts in every layer, and fixed multipliers throughout.
spec_version: 1
model_type: granitemoe
architectures: [GraniteMoeForCausalLM]
extends: llama

config:
  defaults: {embedding_multiplier: 1.0, attention_multiplier: 1.0, residual_multiplier: 1.0,
             logits_scaling: 1.0, num_local_experts: 8, num_experts_per_tok: 2}
  constraints: $remove

embedding: {scale: $embedding_multiplier}

layer:
  mixer: {branch_scale: $residual_multiplier, scores: {scale: $attention_multiplier}}
  ffn:
    branch_scale: $residual_multiplier
    block: moe
    experts: $num_local_experts
    width: $intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: true}

head: {scale: 1 / $logits_scaling}

weights:
  safetensors:
    layer:
      ffn:
        router: [block_sparse_moe.router.layer, block_sparse_moe.router]
        experts:
          - {prefix: block_sparse_moe, gate+up: input_linear, down: output_linear}
          - {prefix: block_sparse_moe.experts, gate+up: gate_up_proj, down: down_proj}
