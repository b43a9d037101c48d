# DistilBERT: BERT with no token types, under other names.
spec_version: 1
model_type: distilbert
architectures: [DistilBertModel, DistilBertForMaskedLM]
extends: parts/encoder

config:
  defaults: {activation: gelu}
  aliases: {hidden_size: dim, num_hidden_layers: n_layers, num_attention_heads: n_heads, intermediate_size: hidden_dim}
  inert: [sinusoidal_pos_embds]  # such a table is stored too

norm: {eps: 1e-12}

layer:
  ffn: {activation: $activation}

weights:
  safetensors:
    prefix: ["", distilbert]
    layer:
      prefix: transformer.layer.{layer}
      mixer: {prefix: $remove, q: attention.q_lin, k: attention.k_lin, v: attention.v_lin, out: attention.out_lin,
              sum_norm: sa_layer_norm}
      ffn: {up: ffn.lin1, down: ffn.lin2, sum_norm: output_layer_norm}
