# Persimmon: squared ReLU, partial rotation, and a LayerNorm on each head's queries and keys.
spec_version: 1
model_type: persimmon
architectures: [PersimmonForCausalLM]
extends: [llama, parts/layer_norm_mlp, parts/megatron_names, parts/partial_rope]

config:
  defaults: {hidden_act: relu2, partial_rotary_factor: 0.5, qk_layernorm: true,
             max_position_embeddings: 16384}
  fixed: {head_dim: $hidden_size // $num_attention_heads}

layer:
  mixer: {kv_heads: $remove, bias: true, qk_norm: $qk_layernorm}
  ffn: {bias: true}

training: {dropout: {hidden_dropout: ffn}}

weights:
  safetensors:
    final_norm: final_layernorm
    layer:
      mixer: {q+k+v: {name: self_attn.query_key_value}, out: self_attn.dense, q_norm: self_attn.q_layernorm,
              k_norm: self_attn.k_layernorm}
