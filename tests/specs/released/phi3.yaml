# Phi-3, 3.5 and 4: llama with fused projections, and longrope in the long-context models.
spec_version: 1
model_type: phi3
architectures: [Phi3ForCausalLM]
extends: llama

config:
  defaults: {rms_norm_eps: 1e-5, sliding_window: null, max_position_embeddings: 4096,
             original_max_position_embeddings: 4096, partial_rotary_factor: 1.0}
  constraints:
    $hidden_size % $num_attention_heads == 0: $remove
    $rope_parameters.rope_type in [default, longrope]: the only scaling of this model is longrope

layer:
  mixer: {bias: false, window: $sliding_window, rope: {partial: true}}
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      mixer: {q+k+v: self_attn.qkv_proj}
      ffn: {gate+up: mlp.gate_up_proj}
