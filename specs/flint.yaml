# Flint: sigmoid-scored experts beside a shared one, attention sinks, and rotary positions where it slides.
spec_version: 1
model_type: flint
architectures: [FlintForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/local_rope, parts/experts, parts/gguf_routing, parts/gguf_windows]

config:
  defaults: {num_key_value_heads: 4, head_dim: 128, max_position_embeddings: 262144, sliding_window: 513,
             num_experts: 256, num_experts_per_tok: 6, moe_intermediate_size: 512, norm_topk_prob: true,
             shared_expert_intermediate_size: 1024, decoder_sparse_step: 1}
  if_null: {mlp_only_layers: [0, 1]}
  derived:
    sparse: $num_experts > 0 and $layer not in $mlp_only_layers and ($layer + 1) % $decoder_sparse_step == 0
  per_layer:
    layer_types: full_attention if $layer in [0, $num_hidden_layers - 1] or $layer % 4 == 1
      else sliding_attention

layer:
  mixer: {scores: {sinks: true}}
  ffn:
    bias: false
    match: $sparse
    cases:
      true: {router: {scoring: sigmoid}, shared: {width: $shared_expert_intermediate_size}}

weights:
  safetensors:
    layer:
      mixer: {sinks: [self_attn.softmax_offset, self_attn.sinks]}
      ffn: {shared: {prefix: mlp.shared_expert}}
  gguf:
    architecture: flint
    own_head: true
    config:
      mlp_only_layers: positions($config.mlp_layer_types, 'dense')
    fixed: {expert_weights_scale: [0.0, 1.0]}
    derived: {dense_layers: len($mlp_only_layers)}
    metadata:
      expert_shared_count: 1
      attention.rope_pattern: $layer_types[$layer] == sliding_attention
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values:
    output_router_logits: [false]  # with no sparse layer, transformers cannot work out its balancing loss
