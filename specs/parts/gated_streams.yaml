# Several streams, which the mixer, the FFN and the head read through low-rank gates. The gates have the only norms.
spec_version: 1

config:
  defaults: {hc_count: 4, hc_lowrank: 320}
  constraints:
    $hc_count > 1: there must be at least two streams

residual: {block: gated_streams, streams: $hc_count, rank: $hc_lowrank}

layer:
  mixer: {norm: []}
  ffn: {norm: []}

final_norm: false

weights:
  safetensors:
    residual: {prefix: hyper_connection_mixer, norm: hc_norm, down: input_mix_weight_down, up: input_mix_weight_up}
    layer:
      mixer:
        residual: {prefix: attn_hyper_connection, norm: hc_norm, down: input_mix_weight_down,
                   up: input_mix_weight_up, write: block_inject_weight}
      ffn:
        residual: {prefix: mlp_hyper_connection, norm: hc_norm, down: input_mix_weight_down,
                   up: input_mix_weight_up, write: block_inject_weight}
