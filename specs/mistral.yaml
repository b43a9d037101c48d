# Mistral: llama with a sliding window, in every layer unless the config lists their kinds.
spec_version: 1
model_type: mistral
architectures: [MistralForCausalLM]
extends: [parts/decoder, parts/windows, parts/gguf_rope_table]

config:
  defaults: {num_key_value_heads: 8, max_position_embeddings: 131072}

layer:
  mixer: {bias: false}
  ffn: {bias: false}

weights:
  gguf:  # a file that records no window is read as llama, which is the same
    architecture: llama
    when: $attention.sliding_window and not $expert_count
    config: {sliding_window: $attention.sliding_window or null}
    metadata: {attention.sliding_window: null}  # llama.cpp would ignore it

fuzz:
  assume:
    $layer_types[$layer] == (sliding_attention if $sliding_window else full_attention):
      transformers opens a config that lists the kinds as ministral, where the list is proved
