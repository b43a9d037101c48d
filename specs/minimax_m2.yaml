# MiniMax-M2: mixtral with sigmoid scores, a balancing bias and a norm across all heads' queries and keys.
spec_version: 1
model_type: minimax_m2
architectures: [MiniMaxM2ForCausalLM]
extends: [mixtral, parts/qk_norm, parts/gguf_partial_rope]

config:
  defaults: {head_dim: 128, rms_norm_eps: 1e-6, max_position_embeddings: 196608, rope_theta: 5000000.0,
             rotary_dim: null, partial_rotary_factor: $rotary_dim and $rotary_dim / $head_dim,
             num_local_experts: 256, num_experts_per_tok: 8}

layer:
  mixer: {window: $remove, qk_norm: all_heads, rope: {partial: true}}
  ffn: {router: {scoring: sigmoid, choice_bias: buffer}}

weights:
  safetensors:
    layer:
      ffn: {moe: {choice_bias: e_score_correction_bias}}
  gguf:
    architecture: minimax-m2
    own_head: true
    config: {sliding_window: $remove}
    fixed: {expert_gating_func: 2}  # sigmoid
    metadata: {expert_gating_func: 2, expert_feed_forward_length: $intermediate_size}
    vectors: $remove
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values: {rotary_dim: [4, 8, 6]}
