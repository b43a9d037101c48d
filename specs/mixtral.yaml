# Mixtral: llama with one sliding window, and a mixture of experts in every layer.
spec_version: 1
model_type: mixtral
architectures: [MixtralForCausalLM]
extends: [parts/decoder, parts/gguf_rope_table]

config:
  defaults: {num_key_value_heads: 8, sliding_window: null, rms_norm_eps: 1e-5, rope_theta: 1000000.0,
             max_position_embeddings: 131072, num_local_experts: 8, num_experts_per_tok: 2}
  aliases: {num_local_experts: num_experts}

layer:
  mixer: {bias: false, window: $sliding_window}
  ffn:
    block: moe
    experts: $num_local_experts
    width: $intermediate_size
    activation: $hidden_act
    router: {top_k: $num_experts_per_tok, renormalize: true}

weights:
  safetensors:
    layer:
      ffn:
        moe:
          prefix: [block_sparse_moe, mlp]
          router: gate
          experts:  # one by one, or stacked
            - {prefix: "experts.{expert}", gate: w1, up: w3, down: w2}
            - {prefix: experts, gate+up: gate_up_proj, down: down_proj}
  gguf:
    architecture: llama
    when: $expert_count
    config: {num_local_experts: $expert_count, num_experts_per_tok: $expert_used_count,
             sliding_window: $attention.sliding_window or null}
    fixed: {expert_count: $remove}
    metadata: {attention.sliding_window: null}  # llama.cpp would ignore it
