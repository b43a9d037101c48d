# xLSTM 7B: a matrix LSTM and a gated MLP in every layer.
spec_version: 1
model_type: xlstm
architectures: [xLSTMForCausalLM]

config:
  defaults: {hidden_size: 4096, num_hidden_layers: 32, num_blocks: null, num_heads: 8, qk_dim_factor: 0.5,
             v_dim_factor: 1.0, use_bias: false, gate_soft_cap: 15.0, eps: 1e-6, norm_eps: 1e-6,
             ffn_proj_factor: 2.667, ffn_round_up_to_multiple_of: 64, output_logit_soft_cap: 30.0,
             max_position_embeddings: 262144}  # the model has no limit
  if_null: {embedding_dim: $hidden_size}
  derived:
    num_hidden_layers: $num_blocks or $num_hidden_layers
    key_width: int($hidden_size * $qk_dim_factor)
    value_width: int($hidden_size * $v_dim_factor)
    grain: $ffn_round_up_to_multiple_of
  fixed:
    add_out_norm: true  # the makers' own code obeys it, and transformers does not
    weight_mode: single
  constraints:
    $embedding_dim == $hidden_size: the embedding must be as wide as the layers
    $key_width % $num_heads == $value_width % $num_heads == 0: the heads must divide the keys and the values

norm: {block: rms_norm, eps: $norm_eps, bias: $use_bias}

layer:
  mixer:
    norm: before
    block: matrix_lstm
    heads: $num_heads
    key_dim: $key_width // $num_heads
    value_dim: $value_width // $num_heads
    bias: $use_bias
    soft_cap: $gate_soft_cap
    eps: $eps
    out_norm: {block: layer_norm}
  ffn:
    norm: before
    block: gated_mlp
    width: int(($hidden_size * $ffn_proj_factor + $grain - 1) // $grain) * $grain
    activation: silu
    bias: $use_bias

final_norm: {bias: false}

head: {tied: false, soft_cap: $output_logit_soft_cap}

weights:
  safetensors:
    prefix: [backbone, ""]
    embedding: embeddings
    final_norm: out_norm
    head: /lm_head
    layer:
      prefix: blocks.{layer}
      mixer:
        norm: norm_mlstm
        matrix_lstm: {prefix: mlstm_layer, q: q, k: k, v: v, gate: ogate_preact, input_gate: igate_preact,
                      forget_gate: fgate_preact, out_norm: multihead_norm, out: out_proj}
      ffn: {norm: norm_ffn, gate: ffn.proj_up_gate, up: ffn.proj_up, down: ffn.proj_down}

fuzz:
  values:
    embedding_dim: [null, $hidden_size]
    num_blocks: [null, 2, 3]
    qk_dim_factor: [0.5, 1.0, 0.25]
    v_dim_factor: [1.0, 1.5, 0.75]
    mode: [inference]  # the others run only whole chunks
    inference_state_dtype: [float32]  # the state is always float32 here
    max_inference_chunksize: [16384]  # past this, transformers makes a cache that a tiny model does not fit
