# The first GPT: each norm follows its sum, and there is none at the end.
spec_version: 1
model_type: openai-gpt
architectures: [OpenAIGPTLMHeadModel]
extends: gpt2

config:
  defaults: {max_position_embeddings: 512, afn: gelu}
  fixed: $remove

layer:
  mixer: {norm: after_sum, scores: $remove}
  ffn:
    norm: after_sum
    width: 4 * $hidden_size
    activation:
      match: $afn
      cases: {gelu: gelu_new, relu: relu, silu | swish: silu}

final_norm: false

weights:
  safetensors:
    embedding: tokens_embed
    positions: positions_embed
    layer: {mixer: {sum_norm: ln_1}, ffn: {sum_norm: ln_2}}
    skip: ["*.attn.bias", "*position_ids"]
