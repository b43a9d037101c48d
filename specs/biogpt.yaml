# BioGPT: learned positions on a scaled embedding.
spec_version: 1
model_type: biogpt
architectures: [BioGptForCausalLM]
extends: [parts/plain_decoder, parts/fairseq_names]

config:
  required: [num_attention_heads, intermediate_size]
  defaults: {hidden_act: gelu, scale_embedding: true, max_position_embeddings: 1024}
  inert: [layer_norm_eps]

norm: {eps: 1e-5}
embedding: {scale: sqrt($hidden_size) if $scale_embedding else 1, learned_positions: {offset: 2}}

layer:
  ffn: {width: $intermediate_size, activation: $hidden_act}

training: {dropout: {hidden_dropout_prob: [embedding, branches]}}

weights:
  safetensors: {prefix: [biogpt, ""], head: /output_projection}
