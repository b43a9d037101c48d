# Command R, Command R+ and Aya: attention beside the MLP on one LayerNorm, and scaled logits.
spec_version: 1
model_type: cohere
architectures: [CohereForCausalLM]
extends: [parts/decoder, parts/qk_norm]

config:
  defaults: {layer_norm_eps: 1e-5, logit_scale: 0.0625, use_qk_norm: false, rope_theta: 500000.0,
             max_position_embeddings: 8192, tie_word_embeddings: true}

norm: {block: layer_norm, eps: $layer_norm_eps, bias: false}

layer:
  mixer: {qk_norm: per_head_unshared if $use_qk_norm else null, rope: {layout: interleaved}}
  ffn: {norm: shared, parallel: true, bias: false}

head: {scale: $logit_scale}

weights:
  gguf:
    architecture: command-r
    config:
      layer_norm_eps: $attention.layer_norm_epsilon
      logit_scale: $logit_scale or 1.0
      use_qk_norm: $shapes['blk.0.attn_q_norm.weight'] != null
      tie_word_embeddings: true
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
      not $attention_bias: llama.cpp has no bias on attention's output
      (not $use_qk_norm) == ($num_hidden_layers < 64): llama.cpp takes these norms from 64 layers up, and only then
    names:
      layer:
        mixer:
          q_norm: {name: attn_q_norm, shape: [-1, $head_dim]}
          k_norm: {name: attn_k_norm, shape: [-1, $head_dim]}
          permuted: $remove
