# Qwen3 with a mixture of experts in place of the MLP, in all layers or in some.
spec_version: 1
model_type: qwen3_moe
architectures: [Qwen3MoeForCausalLM]
extends: [qwen3, parts/gguf_experts]

config:
  defaults: {num_key_value_heads: 4, head_dim: $hidden_size // $num_attention_heads,
             num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768,
             norm_topk_prob: false, decoder_sparse_step: 1}
  if_null: {mlp_only_layers: []}
  aliases: {num_experts: num_local_experts}
  per_layer: $remove

layer:
  mixer: {window: $window}
  ffn:
    match: $num_experts > 0 and $layer not in $mlp_only_layers and ($layer + 1) % $decoder_sparse_step == 0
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
  gguf: {architecture: qwen3moe}
