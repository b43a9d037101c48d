# Over parts/gguf, for gated short convolutions in the layers that `layer_types` calls conv.
spec_version: 1
extends: gguf_hybrid

weights:
  gguf:
    config:
      rms_norm_eps: $remove
      norm_eps: $attention.layer_norm_rms_epsilon
      conv_L_cache: $shortconv.l_cache
      conv_bias: $shapes['blk.*.shortconv.conv.bias'] != null
    derived:
      recurrent: $layer_types[$layer] == conv
    cautions:
      not $conv_bias: llama.cpp has no biases in a short convolution
    names:
      layer:
        mixer:
          permuted: $remove
          short_convolution: {in_gate+out_gate+x: shortconv.in_proj, conv: shortconv.conv, out: shortconv.out_proj}
