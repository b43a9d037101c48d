# Qwen3-VL with a mixture of experts in place of the MLP, in all layers or in some.
spec_version: 1
model_type: qwen3_vl_moe
architectures: [Qwen3VLMoeForConditionalGeneration]
extends: [qwen3_vl, parts/experts, parts/gguf_experts]

config:
  defaults: {num_key_value_heads: 16, head_dim: null, num_experts: 60, num_experts_per_tok: 4, decoder_sparse_step: 1}
  if_null: {mlp_only_layers: []}
  aliases: {num_experts: num_local_experts}
  derived:
    sparse: $num_experts > 0 and $layer not in $mlp_only_layers and ($layer + 1) % $decoder_sparse_step == 0
    norm_topk_prob: true
  fixed: {norm_topk_prob: true}

weights:
  safetensors:
    layer:
      ffn:
        experts:  # stacked as transformers saves them, stacked as published, or one by one
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
          - prefix: mlp.experts
            gate+up: {name: gate_up_proj, transpose: true}
            down: {name: down_proj, transpose: true}
          - {prefix: "mlp.experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
  gguf: {architecture: qwen3vlmoe}

fuzz:
  values:
    output_router_logits: [false]  # with no sparse layer, transformers cannot work out its balancing loss
