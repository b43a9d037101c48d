# Dory: a normalised transformer (nGPT) whose middle layers run n_recurrent_loops times, each time with keys and values
# of their own. A published config counts attention and the MLP as a layer each, and marks the second as `mlp`.
spec_version: 1
model_type: dory
architectures: [DoryForCausalLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 4, head_dim: 256, hidden_act: silu, attention_bias: false, mlp_bias: false,
             sliding_window: 1024, layer_types: null, n_input_layers: 8, n_output_layers: 8, n_recurrent_loops: 2,
             initializer_range: 0.0177, ngpt_alpha_init: 0.05, max_position_embeddings: 8192}
  if_null:
    rope_parameters: {full_attention: {rope_theta: 10000000.0}, sliding_attention: {rope_theta: 10000.0}}
  rope_by_kind: {full_attention: {}, sliding_attention: {}}
  derived:
    entries: 2 if $layer_types and mlp in $layer_types else 1  # of the config, for each layer
    first: $n_input_layers // $entries
    last: $n_output_layers // $entries
    num_hidden_layers: $first + ($num_hidden_layers // $entries - $first - $last) * $n_recurrent_loops + $last
    looped: ($num_hidden_layers - $first - $last) // $n_recurrent_loops
    loops_done: min(max($layer - $first, 0) // $looped, $n_recurrent_loops - 1)
    stored: $layer - $loops_done * $looped
    new_loop: $stored == $first
    kind:
      $layer_types[$stored * $entries] if $layer_types else sliding_attention if ($stored + 1) % 4 else full_attention
  fixed: {recurrent_kv_cache_mode: per_loop}
  constraints:
    $looped > 0: some layers must lie between the input layers and the output layers
  inert: [n_recurrent_layers]  # the other counts determine it

norm: {block: l2_norm, eps: 1e-6, weight: false}

residual: {block: interpolation, rate_scale: $ngpt_alpha_init / $initializer_range}

layer:
  keep:
    match: $layer == $first
    cases:
      true: {direct: true, block: identity, norm: before, output: loop_input}
  normalise:
    match: $new_loop
    cases:
      true: {direct: true, block: identity, norm: before, skip_scale: 0}
  add_input:
    match: $new_loop
    cases:
      true: {direct: true, block: identity, input: loop_input}
  mixer:
    norm: after
    block: channel_scaled_attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    qk_norm: per_head
    query_gain_scale: sqrt($head_dim) / $initializer_range
    output_gate: {bias: false}
    gate_gain_scale: $hidden_size ** 0.25 / $initializer_range
    out_norm: true
    rope:
      settings: $rope_parameters[$kind]
    window:
      match: $kind
      cases: {full_attention: null, sliding_attention: $sliding_window}
  ffn: {norm: after, block: channel_scaled_gated_mlp, width: $intermediate_size, activation: $hidden_act,
        bias: $mlp_bias, gain_scale: sqrt($hidden_size), out_norm: true}

head: {gain: true, scale: 1 / $initializer_range}

weights:
  safetensors:
    prefix: [model, backbone, ""]
    embedding: [embed_tokens, embeddings]
    head: /lm_head
    head_gain: /lm_head.logit_scale
    layer:  # as transformers saves them, or as published
      mixer:
        - {layer_number: $stored, prefix: "layers.{layer}", q: self_attn.q_proj, k: self_attn.k_proj,
           v: self_attn.v_proj, out: self_attn.o_proj, gate: [self_attn.gate_proj, self_attn.g_proj],
           query_gain: self_attn.sqk, gate_gain: self_attn.s_gate, residual: {rate: lambda_1}}
        - {layer_number: 2 * $stored, prefix: "layers.{layer}", q: mixer.q_proj, k: mixer.k_proj, v: mixer.v_proj,
           out: mixer.o_proj, gate: mixer.g_proj, query_gain: mixer.sqk, gate_gain: mixer.s_gate,
           residual: {rate: attn_alpha}}
      ffn:
        - {layer_number: $stored, prefix: "layers.{layer}", gate: mlp.gate_proj, up: mlp.up_proj, down: mlp.down_proj,
           gate_gain: mlp.suv_gate, up_gain: mlp.suv_up, residual: {rate: lambda_2}}
        - {layer_number: 2 * $stored + 1, prefix: "layers.{layer}", gate: mixer.gate_proj, up: mixer.up_proj,
           down: mixer.down_proj, gate_gain: mixer.suv_gate, up_gain: mixer.suv_up, residual: {rate: mlp_alpha}}

fuzz:
  always: [n_input_layers, n_output_layers, initializer_range]
  values:
    num_hidden_layers: [4, 6, 2]
    n_input_layers: [0, 2, 1]
    n_output_layers: [0, 2, 1]
    n_recurrent_layers: [null]
    n_recurrent_loops: [2, 1, 3]
    initializer_range: [0.6, 1.3]  # test weights are near 1, and trained ones near this
    layer_types:
      - null
      - [sliding_attention, mlp, full_attention, mlp]
      - [full_attention, sliding_attention, sliding_attention, full_attention]
      - [full_attention, mlp, sliding_attention, mlp, full_attention, mlp]
    rope_parameters:  # this model has no old keys
      - null
      - {full_attention: {rope_type: linear, factor: 8.0, rope_theta: 500.0},
         sliding_attention: {rope_type: default, rope_theta: 100.0}}
  assume:
    not $layer_types or len($layer_types) == $entries * ($first + $looped + $last): transformers needs one for each
