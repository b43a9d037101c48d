# Kolibri 1: experts chosen by their logits plus a bias, and a norm on both sides of each branch.
spec_version: 1
model_type: kolibri1
architectures: [Kolibri1ForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/local_rope, parts/experts, parts/gguf_routing, parts/gguf_windows]

config:
  required: [num_attention_heads]
  defaults: {num_key_value_heads: 4, head_dim: 128, max_position_embeddings: 262144, sliding_window: 513,
             num_experts: 384, num_experts_per_tok: 6, moe_intermediate_size: 512,
             shared_expert_intermediate_size: 512}
  aliases: {num_experts: num_local_experts}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % 5 else full_attention

layer:
  mixer:
    norm: [before, after]
    bias: false
    rope:
      match: $sliding_window and $layer_types[$layer] == full_attention
      cases: {true: null}
  ffn:
    norm: [before, after]
    width: $moe_intermediate_size
    bias: false
    match: $sparse
    cases:
      true:
        router: {scoring: sigmoid, choice_bias: buffer, choose_by: logits}
        shared: {width: $shared_expert_intermediate_size}

weights:
  safetensors:
    layer:
      mixer: {post_norm: [post_attn_norm, post_self_attn_layernorm]}
      ffn:
        post_norm: [post_ffn_norm, post_mlp_layernorm]
        choice_bias: [moe.router.expert_bias, mlp.gate.e_score_correction_bias]
  gguf:
    architecture: kolibri1
    own_head: true
    fixed: {expert_weights_scale: [0.0, 1.0], expert_shared_count: 1, leading_dense_block_count: 0}
    metadata: {expert_shared_count: 1}
    cautions: $remove
    names: {layer: {mixer: {permuted: $remove}}}
