# MPT and Replit Code: ALiBi, and no biases.
spec_version: 1
model_type: mpt
architectures: [MptForCausalLM, MPTForCausalLM]
extends: parts/plain_decoder

config:
  defaults: {expansion_ratio: 4, attn_config.alibi_bias_max: 8, attn_config.clip_qkv: null,
             attn_config.softmax_scale: null}
  aliases: {hidden_size: d_model, num_hidden_layers: n_layers, num_attention_heads: n_heads,
            max_position_embeddings: max_seq_len}
  fixed: {no_bias: true, logit_scale: null, norm_type: [low_precision_layernorm, layernorm],
          attn_config.attn_type: multihead_attention, attn_config.alibi: true, attn_config.qk_ln: false,
          attn_config.prefix_lm: false}

norm: {bias: false}

layer:
  mixer:
    bias: false
    clip: $attn_config.clip_qkv or null
    scores: {scale: $attn_config.softmax_scale, alibi: {max_exponent: $attn_config.alibi_bias_max}}
  ffn: {width: int($expansion_ratio * $hidden_size), activation: gelu, bias: false}

training: {dropout: {attn_pdrop: [scores, branches], resid_pdrop: [], emb_pdrop: []}}

weights:
  safetensors:
    final_norm: norm_f
    layer:
      prefix: blocks.{layer}
      mixer: {norm: norm_1, q+k+v: attn.Wqkv, out: attn.out_proj}
      ffn: {norm: norm_2, up: ffn.up_proj, down: ffn.down_proj}
  gguf:
    architecture: mpt
    config:
      expansion_ratio: $feed_forward_length / $embedding_length
      attn_config.alibi_bias_max: $attention.max_alibi_bias
      attn_config.clip_qkv: $attention.clamp_kqv or null
    metadata: {feed_forward_length: int($expansion_ratio * $hidden_size)}

fuzz:
  values:
    expansion_ratio: [4]  # transformers takes this value and the next, whatever the config says
    attn_config.alibi_bias_max: [8]
    attn_config.attn_pdrop: [0]
    num_attention_heads: [2, 12, 4, 1, 3, 6]  # with up to 8 heads, bfloat16 holds each ALiBi slope exactly
  unreachable:
    layer.mixer.scores.alibi.max_exponent varied: transformers takes 8 whatever the config says
