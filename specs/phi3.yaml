# Phi-3, 3.5 and 4: llama with fused projections, and longrope in the long-context models.
spec_version: 1
model_type: phi3
architectures: [Phi3ForCausalLM]
extends: [parts/decoder, parts/gguf_partial_rope, parts/gguf_longrope]

config:
  defaults: {rms_norm_eps: 1e-5, sliding_window: null, max_position_embeddings: 4096,
             original_max_position_embeddings: 4096, partial_rotary_factor: 1.0}
  constraints:
    $rope_parameters.rope_type in [default, longrope]: the only scaling of this model is longrope

layer:
  mixer: {bias: false, window: $sliding_window, rope: {partial: true}}
  ffn: {bias: false}

training: {dropout: {embd_pdrop: []}}

weights:
  safetensors:
    layer:
      mixer: {q+k+v: self_attn.qkv_proj}
      ffn: {gate+up: mlp.gate_up_proj}
  gguf:
    architecture: phi3
    config:
      sliding_window: $attention.sliding_window or null
      original_max_position_embeddings: $rope.scaling.original_context_length or $context_length
    metadata: {attention.sliding_window: $sliding_window or 0}
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
      not $sliding_window or $sliding_window >= $max_position_embeddings: llama.cpp ignores this window
    names:
      layer:
        mixer: {q: $remove, k: $remove, v: $remove, permuted: $remove}
        ffn: {gate: $remove, up: $remove, gate+up: ffn_up}
