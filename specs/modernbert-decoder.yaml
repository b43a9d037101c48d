# The Ettin decoders: ModernBERT made causal, with its norm on the embedding and its dense layer in the head.
spec_version: 1
model_type: modernbert-decoder
architectures: [ModernBertDecoderForCausalLM]
extends: [llama, parts/windows, parts/rope_by_kind]

config:
  defaults: {hidden_activation: gelu, norm_eps: 1e-5, norm_bias: false, sliding_window: $local_attention // 2,
             local_attention: 128, global_attn_every_n_layers: 3, global_rope_theta: 160000.0,
             local_rope_theta: 10000.0, classifier_activation: gelu, classifier_bias: false,
             decoder_bias: true, max_position_embeddings: 8192, tie_word_embeddings: true}
  per_layer:
    layer_types: sliding_attention if $layer % $global_attn_every_n_layers else full_attention
  rope_by_kind:
    full_attention: {rope_theta: $global_rope_theta}
    sliding_attention: {rope_theta: $local_rope_theta, rope_scaling: $rope_scaling}
  fixed: {head_dim: $hidden_size // $num_attention_heads}

norm: {block: layer_norm, eps: $norm_eps, bias: $norm_bias}
embedding: {norm: true}

layer:
  mixer: {norm: before if $layer else null, kv_heads: $remove}
  ffn: {activation: $hidden_activation}

head:
  transform: {activation: $classifier_activation, bias: $classifier_bias, norm: true}
  bias: $decoder_bias

training: {dropout: {attention_dropout: [scores, mixer], mlp_dropout: activation}}

weights:
  safetensors:
    embedding: embeddings.tok_embeddings
    embedding_norm: embeddings.norm
    final_norm: final_norm
    head_transform: /lm_head.dense
    head_norm: /lm_head.norm
    head: /decoder
    layer:
      mixer: {norm: attn_norm, q: attn.q_proj, k: attn.k_proj, v: attn.v_proj, out: attn.Wo}
      ffn: {norm: mlp_norm, gate+up: mlp.Wi, down: mlp.Wo}

fuzz:
  values:  # transformers fails on a null window, and on a range of 0
    {global_rope_theta: [160000.0, 300.0], local_rope_theta: [10000.0, 50.0], local_attention: [8, 5, 33],
     sliding_window: [4, 2, 17], initializer_range: [0.1], initializer_cutoff_factor: [2.0]}
