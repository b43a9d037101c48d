# Solar Open: balanced experts in every layer.
spec_version: 1
model_type: solar_open
architectures: [SolarOpenForCausalLM]
extends: [parts/decoder, parts/balanced_experts, parts/gguf_glm4_moe]

config:
  required: [num_attention_heads]
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 131072,
             rope_theta: 1000000.0, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 1280}
  derived: {sparse: true}

layer:
  mixer: {out_bias: false}
  ffn: {width: $moe_intermediate_size, bias: false}

weights:
  gguf:
    architecture: glm4moe
    when: false
    derived: {dense_layers: 0, rotary_width: $head_dim}
