# A norm on each branch's output, and none on its input.
spec_version: 1

layer:
  mixer: {norm: after}
  ffn: {norm: after}

weights:
  safetensors:
    layer:
      mixer: {post_norm: post_attention_layernorm}
      ffn: {post_norm: post_feedforward_layernorm}
