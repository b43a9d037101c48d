# BLOOM and BLOOMZ: ALiBi, and a norm on the embedding.
spec_version: 1
model_type: bloom
architectures: [BloomForCausalLM]
extends: [parts/plain_decoder, parts/megatron_names]

config:
  defaults: {apply_residual_connection_post_layernorm: false, slow_but_exact: false, pretraining_tp: 1}
  aliases: {hidden_size: n_embed, num_hidden_layers: n_layer, num_attention_heads: n_head}

embedding: {norm: true}

layer:
  mixer: {scores: {alibi: true}, skip_from_norm: $apply_residual_connection_post_layernorm}
  ffn: {activation: gelu_new, skip_from_norm: $apply_residual_connection_post_layernorm}

weights:
  safetensors: {embedding: word_embeddings, embedding_norm: word_embeddings_layernorm}
  gguf:
    architecture: bloom
    config:  # the converter writes the hidden size if the config has no length
      max_position_embeddings: max($context_length, 2048) if $context_length == $embedding_length else $context_length
    metadata: {context_length: $max_position_embeddings, feed_forward_length: 4 * $hidden_size}

fuzz:
  assume:
    $pretraining_tp == 1 or not $slow_but_exact: transformers forgets two biases when it sums in slices
