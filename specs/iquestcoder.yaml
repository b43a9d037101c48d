# IQuest-Coder: llama with other defaults.
spec_version: 1
model_type: iquestcoder
architectures: [IQuestCoderForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 131072}
  fixed: {clip_qkv: null, use_sliding_window: false}  # transformers refuses them too

weights:
  gguf: {architecture: llama, when: false}
