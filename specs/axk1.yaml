# A.X K1: deepseek_v3 with a norm on what the experts give.
spec_version: 1
model_type: axk1
architectures: [AXK1ForCausalLM]
extends: [deepseek_v3, parts/mlp_layer_types]

config:
  defaults: {max_position_embeddings: 32768, num_experts: 192, first_k_dense_replace: 1, moe_layer_freq: 1,
             num_nextn_predict_layers: 0}
  per_layer:
    mlp_layer_types: sparse if $layer >= $first_k_dense_replace and $layer % $moe_layer_freq == 0 else dense

layer:
  ffn:
    match: $sparse
    cases:
      true: {norm: [before, after]}

weights:
  safetensors:
    layer:
      ffn: {post_norm: [post_mlp_layernorm, mlp.post_mlp_layernorm]}
    skip: ["*.rotary_emb.inv_freq", "*.post_mlp_layernorm.weight"]  # dense layers store that norm, unused
