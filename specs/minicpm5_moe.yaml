# MiniCPM5's mixture of experts: balanced experts and gated attention.
spec_version: 1
model_type: minicpm5_moe
architectures: [MiniCPM5MoeForCausalLM, MiniCPM5MoEForCausalLM]
extends: [parts/decoder, parts/balanced_experts, parts/mlp_layer_types]

config:
  defaults: {num_key_value_heads: 2, head_dim: 128, max_position_embeddings: 524288, rope_theta: 5000000.0,
             num_experts: 160, num_experts_per_tok: 16, moe_intermediate_size: 512,
             routed_scaling_factor: 3.66}
  fixed: {use_gated_attention: true}

layer:
  mixer: {output_gate: per_channel}
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      mixer:
        q+gate: [{name: self_attn.q_gate_proj, ungroup: heads}, {name: self_attn.q_proj, ungroup: heads}]
