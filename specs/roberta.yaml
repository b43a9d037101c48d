# RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id.
spec_version: 1
model_type: [roberta, xlm-roberta]
architectures: [RobertaModel, RobertaForMaskedLM, XLMRobertaModel, XLMRobertaForMaskedLM]
extends: bert

config:
  defaults: {pad_token_id: 1}
  derived:
    max_position_embeddings: $max_position_embeddings - $pad_token_id - 1

embedding:
  learned_positions: {offset: $pad_token_id + 1, padding_token: $pad_token_id}

weights:
  safetensors:
    prefix: ["", roberta]

fuzz:
  values: {pad_token_id: [1, 0, 2]}
