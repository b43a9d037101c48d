# Phi-1, 1.5 and 2: attention beside the MLP on one norm, with biases everywhere.
spec_version: 1
model_type: phi
architectures: [PhiForCausalLM]
extends: [parts/decoder, parts/layer_norm_mlp, parts/partial_rope, parts/gguf_partial_rope]

config:
  defaults: {hidden_act: gelu_new, partial_rotary_factor: 0.5, qk_layernorm: false}

layer:
  mixer: {bias: true, qk_norm: $qk_layernorm}
  ffn: {norm: shared, parallel: true, bias: true}

head: {bias: true}

weights:
  safetensors:
    final_norm: final_layernorm
    layer:
      mixer: {out: self_attn.dense, q_norm: self_attn.q_layernorm, k_norm: self_attn.k_layernorm}
      ffn: {up: mlp.fc1, down: mlp.fc2}
  gguf:
    architecture: phi2
    config:
      intermediate_size: $shapes['blk.0.ffn_up.weight'][0] if $shapes['blk.0.ffn_up.weight'] else $feed_forward_length
    metadata: {feed_forward_length: $intermediate_size}
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
    own_head: true
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  assume:
    $head_dim == $hidden_size // $num_attention_heads or not $qk_layernorm:
      transformers sizes these norms without head_dim
