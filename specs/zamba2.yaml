# Zamba2: Mamba-2 layers. Hybrid layers take turns at a few shared transformer blocks, each time with adapters of their
# own. A block reads the stream beside the embedding, and a projection of its result joins the Mamba's input alone.
spec_version: 1
model_type: zamba2
architectures: [Zamba2ForCausalLM]

config:
  required: [layers_block_type, num_attention_heads]
  defaults: {hidden_act: gelu, rms_norm_eps: 1e-5, add_bias_linear: false, num_mem_blocks: 1, adapter_rank: 128,
             use_shared_attention_adapter: false, use_mem_rope: false, use_long_context: false, n_mamba_heads: 8,
             mamba_expand: 2, mamba_d_state: 64, mamba_d_conv: 4, mamba_ngroups: 1, time_step_min: 0.001,
             tie_word_embeddings: true, max_position_embeddings: 4096}
  if_null: {num_key_value_heads: $num_attention_heads, intermediate_size: 4 * $hidden_size}
  derived:
    max_position_embeddings: 16384 if $use_long_context else $max_position_embeddings
    head_dim: 2 * $hidden_size // $num_attention_heads
    hybrid: $layers_block_type[$layer] == hybrid
    hybrids: positions($layers_block_type, 'hybrid')
    turn: index($hybrids, $layer) if $hybrid else 0
    # Untied, each layer has a block of its own. Tied, the first layer to use a block stores it.
    holder: $hybrids[$turn % $num_mem_blocks] if $hybrid and $tie_word_embeddings else $layer
  constraints:
    len($layers_block_type) == $num_hidden_layers: each layer needs one entry
    $layers_block_type[$layer] in [hybrid, mamba, linear_attention]: a layer is hybrid or linear_attention
    $mamba_expand * $hidden_size % $n_mamba_heads == 0: the state space's heads must divide its width
    ? not $use_shared_attention_adapter or $num_key_value_heads * $head_dim == 2 * $hidden_size
    : with adapters, the keys must be twice as wide as the stream
  inert: [use_conv_bias]  # the convolution always has one

norm: {block: rms_norm, eps: $rms_norm_eps}

embedding: {output: embedding}

layer:
  attention:
    match: $hybrid
    cases:
      true:
        input: {values: [stream, embedding], join: side_by_side}
        output: shared
        norm: before
        block: adapted_attention if $use_shared_attention_adapter else attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        scores: {scale: sqrt(2 / $head_dim)}
        rope:
          match: $use_mem_rope
          cases:
            true: {settings: $rope_parameters}
        match: $use_shared_attention_adapter
        cases:
          true: {adapter_rank: $adapter_rank}
  ffn:
    match: $hybrid
    cases:
      true: {input: shared, output: shared, norm: before, block: adapted_gated_mlp, width: $intermediate_size,
             adapter_rank: $adapter_rank, activation: $hidden_act, bias: $add_bias_linear}
  projection:
    match: $hybrid
    cases:
      true: {input: shared, output: shared, block: linear}
  mixer:
    input:
      match: $hybrid
      cases:
        true: {values: [stream, shared]}
    norm: before
    block: state_space
    heads: $n_mamba_heads
    head_dim: $mamba_expand * $hidden_size // $n_mamba_heads
    state_size: $mamba_d_state
    groups: $mamba_ngroups
    conv_taps: $mamba_d_conv
    conv_bias: true
    bias: $add_bias_linear
    step_range: [$time_step_min, .inf]
    out_norm: {eps: 1e-5}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: final_layernorm
    head: /lm_head
    layer:
      attention:
        layer_number: $holder
        prefix: layers.{layer}.shared_transformer
        norm: input_layernorm
        q: self_attn.q_proj
        k: self_attn.k_proj
        v: self_attn.v_proj
        out: self_attn.o_proj
        adapter:
          layer_number: $turn
          prefix: self_attn
          q_down: linear_q_adapter_list.{layer}.0
          q_up: linear_q_adapter_list.{layer}.1
          k_down: linear_k_adapter_list.{layer}.0
          k_up: linear_k_adapter_list.{layer}.1
          v_down: linear_v_adapter_list.{layer}.0
          v_up: linear_v_adapter_list.{layer}.1
      ffn:
        layer_number: $holder
        prefix: layers.{layer}.shared_transformer
        norm: pre_ff_layernorm
        gate+up: feed_forward.gate_up_proj
        down: feed_forward.down_proj
        adapter: {layer_number: $turn, prefix: "feed_forward.gate_up_proj_adapter_list.{layer}", down: "0",
                  gate+up: "1"}
      projection: {projection: "layers.{layer}.linear"}
      mixer:
        prefix: "'layers.{layer}.mamba_decoder' if $hybrid else 'layers.{layer}'"
        norm: input_layernorm
        state_space: {prefix: mamba, gate+x+b+c+step: in_proj, conv: conv1d, log_rate: A_log, step_bias: dt_bias,
                      feedthrough: D, out_norm: norm, out: out_proj}
    skip:  # further copies of a shared block, or the adapters that an untied one holds for other layers
      - "'*.shared_transformer.*' if $tie_word_embeddings else '*_adapter_list.*'"

fuzz:
  values:
    num_hidden_layers: [3, 2, 5, 4]
    layers_block_type: [hybrid, linear_attention, hybrid, mamba]
    num_mem_blocks: [1, 2]
    mamba_expand: [2, 1]
    time_step_min: [0.4, 0.001]
    chunk_size: [16, 7, 64]
