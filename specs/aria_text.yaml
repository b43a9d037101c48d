# Aria's text model: llama with routed and shared experts in every layer.
spec_version: 1
model_type: aria_text
architectures: [AriaTextForCausalLM]
extends: llama

config:
  defaults: {moe_num_experts: 8, moe_topk: 2, moe_num_shared_experts: 2}

layer:
  ffn:
    block: moe
    experts: $moe_num_experts
    width: $intermediate_size
    activation: silu
    router: {top_k: $moe_topk, renormalize: true}
    shared: {width: $intermediate_size * $moe_num_shared_experts, activation: $hidden_act, bias: $mlp_bias}

weights:
  safetensors:
    layer:
      ffn:
        router: mlp.router
        experts:
          prefix: mlp.experts
          gate+up: [{name: fc1, transpose: true}, {name: gate_up_proj, transpose: true}]
          down: [{name: fc2, transpose: true}, {name: down_proj, transpose: true}]
        shared: {prefix: mlp.shared_experts, gate: gate_proj, up: up_proj, down: down_proj}
