# StableLM-3B and StableLM 2: LayerNorm and partial rotation, and in the largest, parallel branches.
spec_version: 1
model_type: stablelm
architectures: [StableLmForCausalLM]
extends: [llama, parts/partial_rope, parts/gguf_partial_rope]

config:
  defaults: {num_key_value_heads: 32, layer_norm_eps: 1e-5, partial_rotary_factor: 0.25, use_qkv_bias: false,
             qk_layernorm: false, use_parallel_residual: false, max_position_embeddings: 4096}
  fixed: {head_dim: $hidden_size // $num_attention_heads}

norm: {block: layer_norm, eps: $layer_norm_eps}

layer:
  mixer:
    bias: $use_qkv_bias
    out_bias: false
    qk_norm:
      match: $qk_layernorm
      cases: {true: {over: per_head_unshared, bias: false}}
  ffn: {norm: shared if $use_parallel_residual else before, parallel: $use_parallel_residual, bias: false}

training: {dropout: {hidden_dropout: ffn}}

weights:
  safetensors:
    layer:
      mixer:
        q_norm: self_attn.q_layernorm.norms.{head}
        k_norm: self_attn.k_layernorm.norms.{head}
  gguf:
    architecture: stablelm
    config:
      layer_norm_eps: $attention.layer_norm_epsilon
      use_qkv_bias: $config._qkv_bias
      qk_layernorm: $shapes['blk.0.attn_q_norm.weight'] != null
      use_parallel_residual: $shapes['blk.0.ffn_norm.weight'] == null
    inert: {use_parallel_residual: it is true in any file whose config lacked the key}
    metadata: {use_parallel_residual: $use_parallel_residual}
    vectors: $remove
    own_head: true
    names:
      layer:
        mixer:
          q_norm: {name: attn_q_norm, shape: [-1, $head_dim]}
          k_norm: {name: attn_k_norm, shape: [-1, $head_dim]}
          permuted: $remove
