# Hunyuan's dense models: llama with queries and keys normalised after the rotation, and NTK scaling.
spec_version: 1
model_type: hunyuan_v1_dense
architectures: [HunYuanDenseV1ForCausalLM]
extends: parts/decoder

config:
  defaults: {rms_norm_eps: 1e-5}

layer:
  mixer:
    qk_norm: {after_rope: true}
    rope:
      ntk_alpha: ($rope_parameters.rope_type == dynamic and $rope_parameters.alpha) or null
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      mixer: {q_norm: self_attn.query_layernorm, k_norm: self_attn.key_layernorm}
  gguf:
    architecture: hunyuan-dense
    derived:
      ntk_alpha: ($rope_settings.rope_type == dynamic and $head_dim > 2 and $rope_settings.alpha) or 1
    metadata:
      rope.freq_base: $rope_settings.rope_theta * $ntk_alpha ** ($head_dim / max($head_dim - 2, 1))
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  always: [head_dim]  # transformers does not work it out
  values:
    head_dim: [8, 16, 12, 24]
    rope_parameters:  # the fuzzer's own settings have no alpha
      - {rope_type: dynamic, factor: 1.0, alpha: 1000.0}
      - {rope_type: dynamic, factor: 2.0, rope_theta: 100.0}
      - {type: dynamic, factor: 1.0, alpha: 4.0, rope_theta: 100.0}
      - {rope_type: linear, factor: 2.0, alpha: 4.0}
      - null
