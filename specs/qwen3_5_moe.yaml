# Qwen 3.5 and 3.6 with a mixture of experts, and one gated expert that every token shares.
spec_version: 1
model_type: [qwen3_5_moe, qwen3_5_moe_text]
architectures: [Qwen3_5MoeForConditionalGeneration, Qwen3_5MoeForCausalLM]
extends: [qwen3_5, parts/gguf_experts]

config:
  defaults: {num_key_value_heads: 2, num_experts: 256, num_experts_per_tok: 8,
             moe_intermediate_size: 512, shared_expert_intermediate_size: 512}

layer:
  ffn:
    block: moe
    experts: $num_experts
    width: $moe_intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: true}
    shared: {width: $shared_expert_intermediate_size, output_gate: true}

weights:
  safetensors:
    layer:
      ffn:
        router: mlp.gate
        experts:  # stacked, or one by one
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
          - {prefix: "mlp.experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
        shared: {prefix: mlp.shared_expert, gate: gate_proj, up: up_proj, down: down_proj}
        shared_gate: mlp.shared_expert_gate
  gguf: {architecture: qwen35moe}
