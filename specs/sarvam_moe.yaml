# Sarvam 30B: the mathematics of glm4_moe under other names, with queries, keys and values in one tensor.
spec_version: 1
model_type: sarvam_moe
architectures: [SarvamMoEForCausalLM]
extends: glm4_moe

config:
  defaults: {num_key_value_heads: 4, head_dim: 64, use_qk_norm: true, rms_norm_eps: 1e-6,
             rope_theta: 8000000.0, partial_rotary_factor: 1.0, num_experts_per_tok: 6,
             moe_intermediate_size: 1024, routed_scaling_factor: 2.5, num_nextn_predict_layers: 0}
  aliases: {n_shared_experts: num_shared_experts, attention_bias: use_qkv_bias}

weights:
  safetensors:
    embedding: [word_embeddings, embed_tokens]
    layer:
      mixer:
        attention:  # as published, or as transformers holds them in memory
          - {prefix: attention, q+k+v: query_key_value, out: dense,
             q_norm: query_layernorm, k_norm: key_layernorm}
          - {prefix: self_attn, q: q_proj, k: k_proj, v: v_proj, out: o_proj, q_norm: q_norm, k_norm: k_norm}
      ffn: {choice_bias: [mlp.gate.expert_bias, mlp.gate.e_score_correction_bias]}
  gguf:
    architecture: bailingmoe2
    own_head: true
    cautions:
      $use_qk_norm: llama.cpp needs the norms on queries and keys here
      not $attention_bias: llama.cpp has no biases in this attention
      $num_attention_heads * $head_dim == $hidden_size: llama.cpp needs heads that fill the hidden size here
    names:
      layer:
        mixer: {q: $remove, k: $remove, v: $remove}
        ffn: {norm: ffn_norm}
