# Phi-3.5-MoE: mixtral with layer norms, biases, and SparseMixer's weights for its two experts.
spec_version: 1
model_type: phimoe
architectures: [PhimoeForCausalLM, PhiMoEForCausalLM]
extends: [mixtral, parts/gguf_longrope]

config:
  defaults: {num_local_experts: 16, router_jitter_noise: 0.01, lm_head_bias: false}
  derived: {original_max_position_embeddings: null}  # only the one within the rotary settings counts
  fixed: {num_experts_per_tok: 2}
  constraints:
    $rope_parameters.rope_type in [default, longrope]: longrope is the only scaling of this model

norm: {block: layer_norm, eps: $rms_norm_eps}

layer:
  mixer:
    bias: $attention_bias
    rope:
      match: $rope_parameters.rope_type == longrope
      cases:
        true: {scales: [$rope_parameters.short_mscale, $rope_parameters.long_mscale]}
  ffn:
    router: {top_k: 2, renormalize: false, softmax_band: 2 * $router_jitter_noise}

head: {bias: $lm_head_bias}

weights:
  safetensors:
    layer:
      ffn: {moe: {router: [gate, router]}}
  gguf:
    architecture: phimoe
    own_head: true
    config:
      lm_head_bias: $shapes['output.bias'] != null
      rope_parameters:
        short_mscale: $rope.scaling.attn_factor or 1.0
        long_mscale: $rope.scaling.attn_factor or 1.0
    derived: {longrope_gain: $rope_settings.short_mscale}
    vectors: {rope_freqs.weight: $remove}
    cautions:
      not $num_local_experts: llama.cpp has other norms and another router here, so its results will differ
      $attention_bias and $lm_head_bias: llama.cpp needs the biases of the attention and the head here
      $num_attention_heads * $head_dim == $hidden_size: llama.cpp needs heads that fill the hidden size here
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values:
    router_jitter_noise: [0.3, 0.01, 0.8, 0.0]
    rope_parameters:  # transformers takes `short_factor` at every length, so the two lists are equal here
      - null
      - {rope_type: default, rope_theta: 100.0}
      - {rope_type: longrope, original_max_position_embeddings: 16, short_mscale: 1.1, long_mscale: 1.3,
         short_factor: [1.0, 1.5, 2.0, 4.0], long_factor: [1.0, 1.5, 2.0, 4.0]}
