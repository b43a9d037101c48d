# The encoder of BERT's time: learned positions, attention that sees all keys, and a norm after each sum.
spec_version: 1

config:
  required: [intermediate_size, num_attention_heads]
  defaults: {hidden_act: gelu, layer_norm_eps: 1e-12, max_position_embeddings: 512}

norm: {block: layer_norm, eps: $layer_norm_eps}
embedding: {learned_positions: true, norm: true}

layer:
  mixer: {norm: after_sum, block: attention, sees: all, heads: $num_attention_heads, bias: true}
  ffn: {norm: after_sum, block: mlp, width: $intermediate_size, activation: $hidden_act, bias: true}

final_norm: false
head: {logits: false, tied: false}

weights:
  safetensors:
    embedding: embeddings.word_embeddings
    positions: embeddings.position_embeddings
    embedding_norm: [embeddings.LayerNorm, {name: embeddings.LayerNorm.gamma, bias: embeddings.LayerNorm.beta}]
    layer:
      prefix: encoder.layer.{layer}
      mixer:
        prefix: attention
        q: self.query
        k: self.key
        v: self.value
        out: output.dense
        sum_norm: &norm [output.LayerNorm, {name: output.LayerNorm.gamma, bias: output.LayerNorm.beta}]
      ffn: {up: intermediate.dense, down: output.dense, sum_norm: *norm}
    # The heads of the tasks that it was trained on.
    skip: ["*pooler.*", cls.*, lm_head.*, vocab_*, "*classifier.*", qa_outputs.*, "*.position_ids", "*.token_type_ids"]
