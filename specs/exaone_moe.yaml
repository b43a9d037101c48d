# K-EXAONE: balanced experts, and rotary positions only in the layers that slide.
spec_version: 1
model_type: exaone_moe
architectures: [ExaoneMoeForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/local_rope, parts/balanced_experts, parts/mlp_layer_types,
          parts/gguf_expert_groups, parts/gguf_windows, parts/gguf_rope_table]

config:
  defaults: {num_key_value_heads: 32, rms_norm_eps: 1e-5, sliding_window_pattern: 4, num_experts: 64,
             num_experts_per_tok: 8, moe_intermediate_size: 1024, routed_scaling_factor: 2.5}
  aliases: {n_shared_experts: num_shared_experts}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % $sliding_window_pattern else full_attention

layer:
  mixer: {bias: false}
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      ffn: {choice_bias: [mlp.e_score_correction_bias, mlp.gate.e_score_correction_bias]}
    skip: [mtp.*]  # the draft head
  gguf:
    architecture: exaone-moe
    own_head: true
    metadata:
      expert_shared_feed_forward_length: $moe_intermediate_size * $n_shared_experts
    cautions: $remove
    names: {layer: {mixer: {permuted: $remove}}}
