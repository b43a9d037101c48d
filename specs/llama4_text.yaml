# Llama 4's text model: rotary layers see their own chunk; the rest see all, at a growing temperature.
spec_version: 1
model_type: llama4_text
architectures: [Llama4ForCausalLM]
extends: [parts/decoder, parts/gguf_experts, parts/gguf_rope_table]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 131072,
             rope_theta: 500000.0, no_rope_layers: null, no_rope_layer_interval: 4, use_qk_norm: true,
             attention_chunk_size: 8192, attn_temperature_tuning: true, attn_scale: 0.1, floor_scale: 8192,
             intermediate_size_mlp: 16384, num_local_experts: 16, num_experts_per_tok: 1,
             moe_layers: null, interleave_moe_layer_step: 1}
  derived:
    # Despite its name the list has 1 for a layer that rotates. Published configs may leave it empty.
    rotates: $no_rope_layers[$layer] if $no_rope_layers else ($layer + 1) % $no_rope_layer_interval
  per_layer:
    layer_types: chunked_attention if $rotates and $attention_chunk_size else full_attention

layer:
  mixer:
    chunk:
      match: $layer_types[$layer]
      cases: {full_attention: null, chunked_attention: $attention_chunk_size}
    match: $rotates
    cases:
      true:
        rope: {layout: interleaved}
        qk_norm: {match: $use_qk_norm, cases: {true: {weight: false, after_rope: true}}}
      false:
        rope: null
        scores:
          temperature: {gain: $attn_scale if $attn_temperature_tuning else 0, period: $floor_scale, offset: 1}
  ffn:
    width: $intermediate_size_mlp
    bias: false
    match: ($layer + 1) % $interleave_moe_layer_step == 0 if $moe_layers == null else $layer in $moe_layers
    cases:
      true:
        block: moe
        experts: $num_local_experts
        width: $intermediate_size
        activation: $hidden_act
        router: {top_k: $num_experts_per_tok, scoring: sigmoid}
        weight_input: true
        shared: {width: $intermediate_size}

training: {balance: null}

weights:
  safetensors:
    layer:
      ffn:
        gated_mlp: {prefix: feed_forward, gate: gate_proj, up: up_proj, down: down_proj}
        moe:
          prefix: feed_forward
          router: router
          experts: {prefix: experts, gate+up: {name: gate_up_proj, transpose: true},
                    down: {name: down_proj, transpose: true}}
          shared: {prefix: shared_expert, gate: gate_proj, up: up_proj, down: down_proj}
  gguf:
    architecture: llama4
    config:
      intermediate_size: $expert_feed_forward_length
      intermediate_size_mlp: $feed_forward_length
      interleave_moe_layer_step: $interleave_moe_layer_step
      no_rope_layers: 1 if ($attention.rope_pattern[$layer] if $attention.rope_pattern else ($layer + 1) % 4) else 0
      attention_chunk_size: null if $attention.sliding_window == 0 else 8192
      use_qk_norm: $expert_count != 128  # no key says so: Maverick has none
    fixed: {attention.sliding_window: 0}
    metadata: {feed_forward_length: $intermediate_size_mlp}
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  assume:
    $attention_chunk_size or chunked_attention not in $layer_types: transformers needs the size of a chunk
