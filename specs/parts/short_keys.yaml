# The sizes under the names that GPT-2's config gives them.
spec_version: 1

config:
  aliases: {hidden_size: n_embd, num_hidden_layers: n_layer, num_attention_heads: n_head,
            max_position_embeddings: n_positions}
