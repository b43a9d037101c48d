# ModernBERT: rotary positions, a gated MLP, and two layers with a window to each one that sees all keys.
spec_version: 1
model_type: modernbert
architectures: [ModernBertModel, ModernBertForMaskedLM]

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_activation: gelu, norm_eps: 1e-5, norm_bias: false, attention_bias: false, mlp_bias: false,
             local_attention: 128, global_attn_every_n_layers: 3, global_rope_theta: 160000.0,
             local_rope_theta: 10000.0, max_position_embeddings: 8192}
  per_layer:
    layer_types: sliding_attention if $layer % $global_attn_every_n_layers else full_attention
  rope_by_kind:
    full_attention: {rope_theta: $global_rope_theta, rope_scaling: $rope_scaling}
    sliding_attention: {rope_theta: $local_rope_theta, rope_scaling: $rope_scaling}
  fixed: {head_dim: $hidden_size // $num_attention_heads}
  constraints:
    $partial_rotary_factor in [null, 1]: a rotary share outside the rotary settings is not implemented

norm: {block: layer_norm, eps: $norm_eps, bias: $norm_bias}
embedding: {norm: true}

layer:
  mixer:
    norm: before if $layer else null
    block: attention
    sees: all
    heads: $num_attention_heads
    bias: $attention_bias
    rope: {settings: "$rope_parameters[$layer_types[$layer]]"}
    window:
      match: $layer_types[$layer]
      cases: {full_attention: null, sliding_attention: $local_attention // 2 + 1}
  ffn: {norm: before, block: gated_mlp, width: $intermediate_size, activation: $hidden_activation, bias: $mlp_bias}

head: {logits: false, tied: false}

weights:
  safetensors:
    prefix: ["", model]
    embedding: embeddings.tok_embeddings
    embedding_norm: embeddings.norm
    final_norm: final_norm
    layer:
      prefix: layers.{layer}
      mixer: {norm: attn_norm, q+k+v: attn.Wqkv, out: attn.Wo}
      ffn: {norm: mlp_norm, gate+up: mlp.Wi, down: mlp.Wo}
    skip: [head.*, decoder.*, classifier.*]

fuzz:
  values:  # transformers fails on a range of 0
    {global_rope_theta: [160000.0, 300.0], local_rope_theta: [10000.0, 50.0], local_attention: [8, 5, 33],
     initializer_range: [0.1], initializer_cutoff_factor: [2.0]}
  assume:
    not $rope_scaling.type: transformers drops a scaling that is named by `type` and not by `rope_type`
    $layer_types[$layer] not in $rope_parameters or $rope_parameters[$layer_types[$layer]][truncate] != false:
      transformers does not look for it under a kind
