# DBRX: experts stored end to end, clipped queries, keys and values, and layer norms with no bias.
spec_version: 1
model_type: dbrx
architectures: [DbrxForCausalLM]
extends: parts/gguf

config:
  required: [d_model, n_heads]
  defaults: {attn_config.kv_n_heads: 1, attn_config.clip_qkv: null, attn_config.rope_theta: 10000.0,
             rope_theta: $attn_config.rope_theta, ffn_config.ffn_act_fn: null,
             ffn_config.ffn_hidden_size: 3584, ffn_config.moe_num_experts: 4, ffn_config.moe_top_k: 1,
             ffn_config.moe_normalize_expert_weights: 1.0}
  aliases: {num_hidden_layers: n_layers, max_position_embeddings: max_seq_len}
  derived: {hidden_size: $d_model}
  fixed: {tie_word_embeddings: false, ffn_config.moe_normalize_expert_weights: [1.0, null]}

norm: {block: layer_norm, eps: 1e-5, bias: false}

layer:
  mixer:
    norm: before
    block: attention
    heads: $n_heads
    kv_heads: $attn_config.kv_n_heads
    clip: $attn_config.clip_qkv
    rope: {settings: $rope_parameters}
  ffn:
    norm: before
    block: moe
    experts: $ffn_config.moe_num_experts
    width: $ffn_config.ffn_hidden_size
    activation: ($ffn_config.ffn_act_fn and $ffn_config.ffn_act_fn[name]) or silu
    router: {top_k: $ffn_config.moe_top_k, renormalize: $ffn_config.moe_normalize_expert_weights != null}

training: {balance: ffn_config.moe_loss_weight, dropout: {emb_pdrop: []}}

weights:
  safetensors:
    prefix: transformer
    embedding: wte
    final_norm: norm_f
    head: /lm_head
    layer:
      prefix: blocks.{layer}
      mixer: {prefix: norm_attn_norm, norm: norm_1, q+k+v: attn.Wqkv, out: attn.out_proj}
      ffn:
        norm: norm_attn_norm.norm_2
        router: ffn.router.layer
        experts: {prefix: ffn.experts.mlp, gate: w1, up: v1, down: {name: w2, transpose: true}}
  gguf:
    architecture: dbrx
    config:
      d_model: $embedding_length
      n_heads: $attention.head_count
      attn_config.kv_n_heads: $attention.head_count_kv
      attn_config.clip_qkv: $attention.clamp_kqv or null
      ffn_config.ffn_hidden_size: $feed_forward_length
      ffn_config.moe_num_experts: $expert_count
      ffn_config.moe_top_k: $expert_used_count
    derived: {head_width: $d_model // $n_heads}
    fixed: {expert_count: $remove, attention.layer_norm_epsilon: 1e-5}
    metadata: {attention.layer_norm_epsilon: 1e-5, attention.clamp_kqv: $attn_config.clip_qkv or 0}
    names:
      layer:
        mixer: {q: $remove, k: $remove, v: $remove}
        ffn: {norm: attn_output_norm}
  mlx:
    layer:
      ffn: {experts: {prefix: "ffn.experts.{expert}"}}

fuzz:
  always: [attn_config.clip_qkv, attn_config.rope_theta]  # transformers cannot run without either
  values:
    d_model: [24, 48, 72]
    head_dim: [$d_model // $n_heads]  # only the rotary table of transformers reads it
    resid_pdrop: [0.0, 0.1]  # transformers cannot run with null
    attn_config.clip_qkv: [0.8, 2.5, 8]
    attn_config.rope_theta: [10000.0]  # transformers ignores it, though published configs have no other base
    ffn_config.ffn_act_fn: [{name: silu}, {name: gelu}, {}, null]
