# MiniCPM3: latent attention, with fixed scales on the embedding, the branches and the logits.
spec_version: 1
model_type: minicpm3
architectures: [MiniCPM3ForCausalLM]
extends: [llama, parts/latent_attention, parts/gguf_latent_attention, parts/gguf_longrope]

config:
  defaults: {kv_lora_rank: 256, q_lora_rank: 768, qk_nope_head_dim: 64, qk_rope_head_dim: 32,
             v_head_dim: null, scale_emb: 12, scale_depth: 1.4, dim_model_base: 256, rms_norm_eps: 1e-5,
             max_position_embeddings: 32768, tie_word_embeddings: true}
  if_null:
    v_head_dim: $hidden_size // $num_attention_heads
    scale_depth: sqrt($num_hidden_layers)
    dim_model_base: $hidden_size
  derived: {rope_interleave: false, depth_scale: $scale_depth / sqrt($num_hidden_layers)}

embedding: {scale: $scale_emb}

layer:
  mixer: {branch_scale: $depth_scale}
  ffn: {branch_scale: $depth_scale}

head: {scale: $dim_model_base / $hidden_size}

weights:
  gguf:
    architecture: minicpm3
    config:
      v_head_dim: $attention.value_length or $embedding_length // $attention.head_count
    metadata:  # as plain attention, with a key head for each query head
      attention.head_count_kv: $num_attention_heads
      attention.key_length: $qk_nope_head_dim + $qk_rope_head_dim
      attention.value_length: $v_head_dim
      attention.key_length_mla: null
      attention.value_length_mla: null
    vectors: {rope_freqs.weight: $remove}
    cautions:
      $q_lora_rank: llama.cpp needs latent queries here
      not $mlp_bias: llama.cpp has no biases in this MLP
      not $yarn_weight: llama.cpp does not scale the scores for yarn here
    names:
      layer:
        mixer:
          latent_attention: {k: $remove, v: $remove}
