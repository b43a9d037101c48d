# Zamba: Mamba-1 layers with heads. Hybrid layers also run one shared transformer block, on the stream beside the
# embedding, and add a projection of its result to their Mamba's input alone.
spec_version: 1
model_type: zamba
architectures: [ZambaForCausalLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {num_key_value_heads: 16, hidden_act: gelu, rms_norm_eps: 1e-5, attn_layer_period: 6, attn_layer_offset: 4,
             n_mamba_heads: 2, mamba_expand: 2, mamba_d_state: 16, mamba_d_conv: 4, mamba_dt_rank: auto,
             mamba_conv_bias: true, mamba_proj_bias: false, hidden_mamba_act: silu, tie_word_embeddings: true,
             max_position_embeddings: 4096}
  if_null: {attention_head_dim: 2 * $hidden_size // $num_attention_heads}
  per_layer:
    layers_block_type:
      hybrid if $layer == 2 or $layer > 2 and ($layer - 3) % $attn_layer_period == $attn_layer_offset else mamba
  derived:
    hybrid: $layers_block_type[$layer] == hybrid
    # Untied, each layer has a block of its own. Tied, the first hybrid layer stores it.
    holder: index($layers_block_type, 'hybrid') if $hybrid and $tie_word_embeddings else $layer
  fixed: {attention_hidden_size: 2 * $hidden_size}
  constraints:
    $layers_block_type[$layer] in [hybrid, mamba, linear_attention]: a layer is hybrid or linear_attention
    len($layers_block_type) == $num_hidden_layers: each layer needs one entry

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
        block: attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $attention_head_dim
        scores: {scale: sqrt(2 / $attention_head_dim)}
  ffn:
    match: $hybrid
    cases:
      true: {input: shared, output: shared, norm: before, block: gated_mlp, width: $intermediate_size,
             activation: $hidden_act}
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
    block: multi_head_state_space
    width: $mamba_expand * $hidden_size
    heads: $n_mamba_heads
    state_size: $mamba_d_state
    step_rank: ceil($hidden_size / 16) if $mamba_dt_rank == auto else $mamba_dt_rank
    conv_taps: $mamba_d_conv
    conv_bias: $mamba_conv_bias
    activation: $hidden_mamba_act
    bias: $mamba_proj_bias

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: final_layernorm
    head: /lm_head
    layer:
      attention: {layer_number: $holder, prefix: "layers.{layer}.shared_transf", norm: input_layernorm,
                  q: self_attn.q_proj, k: self_attn.k_proj, v: self_attn.v_proj, out: self_attn.o_proj}
      ffn: {layer_number: $holder, prefix: "layers.{layer}.shared_transf", norm: pre_ff_layernorm,
            gate: feed_forward.gate_proj, up: feed_forward.up_proj, down: feed_forward.down_proj}
      projection: {projection: "layers.{layer}.linear"}
      mixer:
        prefix: "'layers.{layer}.mamba_decoder' if $hybrid else 'layers.{layer}'"
        norm: input_layernorm
        multi_head_state_space:
          prefix: mamba
          x+gate: {name: in_proj, ungroup: $mamba_expand * $hidden_size}
          conv: conv1d
          step_latent+b+c: x_proj_weight
          step: {name: dt_proj_weight, bias: dt_proj_bias}
          log_rate: A_log
          feedthrough: D
          out: out_proj
    skip: ["'*.shared_transf.*' if $tie_word_embeddings else null"]  # further copies of the shared block

fuzz:
  values:
    num_hidden_layers: [3, 5, 4, 6]
    layers_block_type: [hybrid, linear_attention, mamba]
    attn_layer_period: [2, 1]
    attn_layer_offset: [0, 1]
    mamba_dt_rank: [auto, 6, 9]
    mamba_expand: [2, 1]
  assume:
    not $tie_word_embeddings or len(positions($layers_block_type, 'hybrid')) != 1:
      transformers cannot tie a shared block that only one layer has
