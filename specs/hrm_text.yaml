# The hierarchical reasoning model: a low stack runs L_cycles times and then a high stack once, H_cycles times over.
# Each pass reads the sum of both stacks' last results. It has keys and values of its own, and its stack's weights.
spec_version: 1
model_type: hrm_text
architectures: [HrmTextForCausalLM]
extends: parts/gguf

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {head_dim: 128, hidden_act: silu, rms_norm_eps: 1e-6, attention_bias: false, mlp_bias: false,
             H_cycles: 2, L_cycles: 3, num_layers_per_stack: null, initializer_range: 0.02}
  if_null: {embedding_scale: 1 / $initializer_range}
  derived:
    passes: $H_cycles * ($L_cycles + 1)
    num_hidden_layers: ($num_layers_per_stack or $num_hidden_layers) * $passes
    depth: $num_hidden_layers // $passes
    turn: $layer // $depth % ($L_cycles + 1)  # the high stack's is the last
    new_pass: $layer > 0 and $layer % $depth == 0
  inert: [prefix_lm]  # it acts only on token_type_ids, without which attention is causal

norm: {block: rms_norm, eps: $rms_norm_eps, weight: false}

embedding: {scale: $embedding_scale, output: high, shift: true}  # the shift is the low stack's first result

layer:
  end_of_pass:
    match: $new_pass
    cases:
      true: {block: identity, norm: before, skip_scale: 0}
  keep:
    match: $new_pass
    cases:
      true: {block: identity, output: low if $turn else high}
  add_other:
    match: $new_pass
    cases:
      true: {block: identity, input: high if $turn else low}
  mixer:
    norm: before
    block: attention
    heads: $num_attention_heads
    head_dim: $head_dim
    bias: $attention_bias
    rope: {settings: $rope_parameters}
    output_gate: per_channel
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_act, bias: $mlp_bias}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    embedding_shift: z_L_init
    head: /lm_head
    layer:
      layer_number: $layer % $depth
      prefix: "'H_module.layers.{layer}' if $turn == $L_cycles else 'L_module.layers.{layer}'"
      mixer:  # fused as published, or as transformers holds them
        - {gate+q+k+v: attn.gqkv_proj, out: attn.o_proj}
        - {prefix: self_attn, gate: gate_proj, q: q_proj, k: k_proj, v: v_proj, out: o_proj}
      ffn:
        - {prefix: mlp, gate+up: gate_up_proj, down: down_proj}
        - {prefix: mlp, gate: gate_proj, up: up_proj}
  gguf:
    architecture: hrm_text
    config:
      num_layers_per_stack: $hrm.layers_per_stack
      H_cycles: $hrm.h_cycles
      L_cycles: $hrm.l_cycles
      embedding_scale: $embedding_scale or 1.0
    fixed: {block_count: $config.num_layers_per_stack * $config.H_cycles * ($config.L_cycles + 1)}
    inert: {hrm.prefix_lm: it acts only on token types}
    metadata: {hrm.layers_per_stack: $depth, hrm.prefix_lm: $outer.prefix_lm}
    constraints:
      not $attention_bias: it has no bias on the gate
    names:
      embedding_shift: {name: hrm.z_l_init, bare: true}
      layer:
        layer_number: $layer % $depth + ($depth if $turn == $L_cycles else 0)
        mixer: {gate: attn_gate}

fuzz:
  values:
    num_hidden_layers: [2, 1, 3]
    num_layers_per_stack: [null, 1, 2]
    H_cycles: [2, 1]
    L_cycles: [1, 2, 3]
    initializer_range: [0.5, 0.02]
