# Apertus: llama with normalised queries and keys, and an ungated MLP whose activation is learned.
spec_version: 1
model_type: apertus
architectures: [ApertusForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/gguf_rope_table]

config:
  defaults: {hidden_act: xielu, rms_norm_eps: 1e-5, rope_theta: 12000000.0, max_position_embeddings: 65536}
  if_null:
    rope_parameters: {rope_type: llama3, rope_theta: 12000000.0, factor: 8.0, low_freq_factor: 1.0,
                      high_freq_factor: 4.0, original_max_position_embeddings: 8192}

layer:
  ffn:
    block: xielu_mlp
    width: $intermediate_size
    match: $hidden_act
    cases:
      xielu: {}
      else: {block: mlp, width: $intermediate_size, activation: $hidden_act}

weights:
  safetensors:
    layer:
      mixer: {norm: attention_layernorm}
      ffn: {norm: feedforward_layernorm, above: mlp.act_fn.alpha_p, below: mlp.act_fn.alpha_n,
            slope: mlp.act_fn.beta, ceiling: mlp.act_fn.eps}
  gguf:
    architecture: apertus
    in_metadata: [xielu.alpha_p, xielu.alpha_n, xielu.beta, xielu.eps]
    own_head: true
    names:
      layer:
        mixer: {permuted: $remove}
        ffn:
          above: {name: xielu.alpha_p, bare: true}
          below: {name: xielu.alpha_n, bare: true}
          slope: {name: xielu.beta, bare: true}
          ceiling: {name: xielu.eps, bare: true}

fuzz:
  values: {hidden_act: [xielu, relu2]}
