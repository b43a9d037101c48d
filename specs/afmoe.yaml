# Arcee Trinity: balanced experts, gated attention, and a norm on both sides of each branch.
spec_version: 1
model_type: afmoe
architectures: [AfmoeForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/local_rope, parts/balanced_experts, parts/gguf_routing,
          parts/gguf_windows]

config:
  defaults: {head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 16384, mup_enabled: false,
             sliding_window: 1024, global_attn_every_n_layers: 4, num_dense_layers: 1,
             num_experts: 64, num_experts_per_tok: 6, n_shared_experts: 2, route_scale: 1.0}
  aliases: {n_shared_experts: num_shared_experts}
  derived: {sparse: $layer >= $num_dense_layers}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % $global_attn_every_n_layers else full_attention
  fixed: {score_func: sigmoid, route_norm: true}

embedding: {scale: sqrt($hidden_size) if $mup_enabled else 1}

layer:
  mixer: {norm: [before, after], output_gate: {bias: false}}
  ffn:
    norm: [before, after]
    bias: false
    match: $sparse
    cases:
      true: {router: {choice_bias: parameter, groups: null, renormalize: true, scale: $route_scale}}

weights:
  safetensors:
    layer:
      mixer: {gate: self_attn.gate_proj, post_norm: post_attention_layernorm}
      ffn: {norm: pre_mlp_layernorm, post_norm: post_mlp_layernorm,
            router: mlp.router.gate, choice_bias: mlp.expert_bias}
  gguf:
    architecture: afmoe
    config:
      mup_enabled: true
      num_dense_layers: $leading_dense_block_count or 0
      route_scale: $expert_weights_scale or 1.0
    fixed: {expert_weights_norm: true}
    derived: {dense_layers: $num_dense_layers}
    metadata: {expert_weights_norm: true}
    constraints:
      ($layer_types[$layer] == full_attention) == ($layer % 4 == 3):
        llama.cpp leaves positions out of every fourth layer here, and of no other
    names:
      layer:
        mixer: {gate: attn_gate, permuted: $remove}

fuzz:
  unreachable:
    config.if_null.head_dim: transformers declares that it may be null, and then cannot run
