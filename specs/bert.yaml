# BERT, and the embedding models that are built on it, such as MiniLM, E5 and BGE.
spec_version: 1
model_type: bert
architectures: [BertModel, BertForMaskedLM]
extends: parts/encoder

config:
  defaults: {type_vocab_size: 2}
  fixed: {is_decoder: false, add_cross_attention: false, position_embedding_type: absolute}

embedding: {token_types: $type_vocab_size}

weights:
  safetensors:
    prefix: ["", bert]
    token_types: embeddings.token_type_embeddings
