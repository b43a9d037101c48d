# A language model of short convolutions alone.
spec_version: 1
model_type: convolution_lm
architectures: [ConvolutionLM]

config:
  required: [channels]
  defaults: {taps: 4, norm_eps: 1e-5}
  derived: {tie_word_embeddings: false}

norm: {block: rms_norm, eps: $norm_eps}

layer:
  mixer: {norm: before, block: convolution_mixer, width: $channels, taps: $taps, activation: silu}

weights:
  safetensors:
    embedding: table
    final_norm: norm
    head: head
    layer:
      prefix: layers.{layer}
      mixer: {norm: norm, in: widen, conv: conv, out: narrow}
