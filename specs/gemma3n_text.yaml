# Gemma 3n's text model: four streams of which each layer updates one, a low-rank branch beside attention,
# a further input for each layer, and last layers that read the keys and values of earlier ones.
spec_version: 1
model_type: gemma3n_text
architectures: [Gemma3nForCausalLM]
extends: [parts/decoder, parts/post_norms, parts/qk_norm, parts/windows, parts/rope_by_kind, parts/gguf_windows,
          parts/gguf_rope_by_kind]

config:
  defaults: {num_key_value_heads: 2, head_dim: 256, hidden_activation: gelu_pytorch_tanh, sliding_window: 512,
             num_kv_shared_layers: 15, altup_num_inputs: 4, altup_active_idx: 0, altup_correct_scale: true,
             laurel_rank: 64, hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144,
             final_logit_softcapping: 30.0, rope_theta: 1000000.0, rope_local_base_freq: 10000.0,
             tie_word_embeddings: true, max_position_embeddings: 32768}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % 5 else full_attention
    activation_sparsity_pattern: 0.95 if $layer < 10 < $num_hidden_layers else 0.0
  rope_by_kind:
    full_attention: {partial_rotary_factor: $partial_rotary_factor}
    sliding_attention: {rope_theta: $rope_local_base_freq}
  derived: {root_half: 0.7071067811865476}
  constraints:
    is_number($intermediate_size) or len($intermediate_size) == $num_hidden_layers: each layer needs one width
    $altup_active_idx < $altup_num_inputs > 1: there must be two streams or more, and the active one among them
  inert: [altup_coef_clip]  # in training only

embedding:
  scale: sqrt($hidden_size)
  per_layer: {width: $hidden_size_per_layer_input, rows: $vocab_size_per_layer_input,
              table_scale: sqrt($hidden_size_per_layer_input), projection_scale: $hidden_size ** -0.5, norm: true,
              scale: $root_half}

residual: {block: alternating_updates, streams: $altup_num_inputs, active: $altup_active_idx,
           router_scale: 1 / $hidden_size}

layer:
  mixer:
    norm: [before, after]
    scores: {scale: 1.0}
    values: {norm: {weight: false}}
    shared_kv: $layer >= $num_hidden_layers - $num_kv_shared_layers
  laurel:  # the stream becomes (stream + mixer + laurel) / sqrt(2)
    parallel: true
    norm: shared
    block: low_rank_residual
    rank: $laurel_rank
    out_norm: true
    skip_scale: $root_half
    branch_scale: $root_half
  ffn:
    norm: [before, after]
    width: $intermediate_size if is_number($intermediate_size) else $intermediate_size[$layer]
    activation: $hidden_activation
    sparsity: $activation_sparsity_pattern[$layer]
    bias: false
  layer_input:
    direct: {stream: $altup_active_idx, onto: all_but_first}
    norm: after
    block: gated_layer_input
    activation: $hidden_activation
    input_gain: $altup_correct_scale

head: {soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    prefix: [model, model.language_model, ""]
    layer_table: embed_tokens_per_layer
    layer_projection: per_layer_model_projection
    layer_projection_norm: per_layer_projection_norm
    residual: {open: "altup_projections.{head}", merge: "altup_unembed_projections.{head}"}
    layer:
      residual: {prefix: altup, norm: router_norm, router: modality_router, predict: prediction_coefs,
                 correct: correction_coefs}
      laurel: {prefix: laurel, down: linear_left, up: linear_right, out_norm: post_laurel_norm}
      ffn: {norm: pre_feedforward_layernorm}
      layer_input: {input_gain: altup.correct_output_scale, gate: per_layer_input_gate, down: per_layer_projection,
                    post_norm: post_per_layer_input_norm}
    skip:
      - ('*.self_attn.[kv]_*' if $num_kv_shared_layers else null)  # published layers that share still have these
      - (null if $altup_correct_scale else '*.correct_output_scale')
  gguf:
    architecture: gemma3n
    config:
      _period: 5
      num_kv_shared_layers: int($attention.shared_kv_layers or 0)
      altup_num_inputs: $altup.num_inputs
      altup_active_idx: $altup.active_idx
      laurel_rank: ($shapes['blk.0.laurel_l.weight'] or [64])[0]
      hidden_size_per_layer_input: $embedding_length_per_layer_input
      vocab_size_per_layer_input: ($shapes['per_layer_token_embd.weight'] or [$config.vocab_size])[0]
      activation_sparsity_pattern: normal_cdf($activation_sparsity_scale[$layer])
      final_logit_softcapping: $final_logit_softcapping or 30.0
    metadata:
      attention.shared_kv_layers: $num_kv_shared_layers
      activation_sparsity_scale: normal_quantile($activation_sparsity_pattern[$layer])
    derived:
      shares: $layer >= $num_hidden_layers - $num_kv_shared_layers
      kv_shape: [$num_key_value_heads * $head_dim, $hidden_size]
    unused:
      blk.{layer}.attn_k.weight: $kv_shape if $shares else null
      blk.{layer}.attn_v.weight: $kv_shape if $shares else null
      blk.{layer}.attn_k_norm.weight: "[$head_dim] if $shares else null"
    padded: {vocab_size_per_layer_input: "max($vocab_size, $vocab_size_per_layer_input)"}
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
      $altup_num_inputs == 4 and $altup_active_idx == 0: llama.cpp has four streams, and updates the first
      $laurel_rank == 64 and $hidden_size_per_layer_input == 256: llama.cpp has only the published sizes
      $shares == ($layer >= 20): llama.cpp shares keys from layer 20 on
      $activation_sparsity_pattern[$layer] == (0.95 if $layer < 10 else 0): llama.cpp has only the published sparsity
      $final_logit_softcapping == 30: llama.cpp caps logits at 30
    names:
      layer_table: per_layer_token_embd
      layer_projection: per_layer_model_proj
      layer_projection_norm: per_layer_proj_norm
      residual:
        open: {name: altup_proj, shape: &streams [-1, $hidden_size, $hidden_size]}
        merge: {name: altup_unembd_proj, shape: *streams}
      layer:
        residual: {norm: altup_router_norm, router: altup_router, predict: altup_predict_coef,
                   correct: altup_correct_coef}
        mixer: {permuted: $remove}
        laurel: {down: laurel_l, up: laurel_r, out_norm: laurel_post_norm}
        layer_input: {input_gain: altup_correct_scale, gate: inp_gate, down: proj, post_norm: post_norm}
      skip: ["'*.attn_[kv][._]*' if $num_kv_shared_layers else null"]

fuzz:
  always: [num_kv_shared_layers, vocab_size_per_layer_input]
  values:
    num_hidden_layers: [4, 2, 3, 5, 11]
    num_kv_shared_layers: [1, 0, 2, 3]
    intermediate_size: [[7, 33, 20, 52], 20, 33, [52, 7]]
    vocab_size_per_layer_input: [20, $vocab_size, 120]
    rope_local_base_freq: [50.0, 10000.0]
