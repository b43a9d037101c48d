# gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate.
spec_version: 1
model_type: gpt_oss
architectures: [GptOssForCausalLM]
extends: [parts/decoder, parts/windows, parts/gguf_experts, parts/gguf_windows]

config:
  defaults: {num_key_value_heads: 8, head_dim: 64, attention_bias: true, sliding_window: 128,
             rms_norm_eps: 1e-5, max_position_embeddings: 131072, rope_theta: 150000.0,
             num_local_experts: 128, num_experts_per_tok: 4, swiglu_alpha: 1.702, swiglu_limit: 7.0}
  if_null:
    rope_parameters: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 4096, truncate: false}
  aliases: {num_local_experts: num_experts}
  per_layer:
    layer_types: full_attention if $layer % 2 else sliding_attention

layer:
  mixer: {scores: {sinks: true}}
  ffn:
    block: moe
    experts: $num_local_experts
    width: $intermediate_size
    bias: true
    activation: {function: silu, slope: $swiglu_alpha, limit: $swiglu_limit, offset: 1}
    router: {top_k: $num_experts_per_tok, renormalize: true, bias: true}

weights:
  safetensors:
    layer:
      mixer: {sinks: self_attn.sinks}
      ffn:
        router: mlp.router
        experts:
          prefix: mlp.experts
          gate+up: {name: gate_up_proj, bias: gate_up_proj_bias, transpose: true, ungroup: width}
          down: {name: down_proj, bias: down_proj_bias, transpose: true}
  gguf:
    architecture: gpt-oss
    own_head: true
    config:
      _period: 2
      rope_parameters:
        cases:
          yarn:  # the published models' files are older than this key, and those models do not truncate
            truncate: $rope.scaling.original_context_length != 4096 if $rope.scaling.yarn_truncate == null
              else $rope.scaling.yarn_truncate
    metadata:
      rope.scaling.yarn_truncate: $rope_settings.truncate != false if $rope_is_yarn else null
    cautions:
      not $attention_bias: $remove
      $attention_bias: llama.cpp needs the attention's biases here
    names:
      layer:
        mixer: {permuted: $remove}
        ffn: {norm: post_attention_norm}

fuzz:
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
