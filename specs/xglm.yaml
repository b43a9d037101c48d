# XGLM, InCoder and fairseq's dense models: sinusoidal positions on a scaled embedding.
spec_version: 1
model_type: xglm
architectures: [XGLMForCausalLM]
extends: [parts/plain_decoder, parts/fairseq_names]

config:
  required: [num_attention_heads, ffn_dim]
  defaults: {activation_function: gelu, scale_embedding: true, pad_token_id: 1}
  aliases: {hidden_size: d_model, num_hidden_layers: num_layers, num_attention_heads: attention_heads}
  fixed: {add_cross_attention: false}
  constraints:
    ($pad_token_id or 0) < 2: a padding id past 1 blanks the vector of one position, which is not implemented

norm: {eps: 1e-5}

embedding:
  scale: sqrt($hidden_size) if $scale_embedding else 1
  sinusoidal_positions: {offset: 2, endpoint: true}

layer:
  ffn: {width: $ffn_dim}

training: {dropout: {dropout: [embedding, branches]}}

weights:
  safetensors:
    skip: ["*embed_positions.weights"]  # the sinusoids
