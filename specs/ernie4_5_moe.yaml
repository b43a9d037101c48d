# ERNIE 4.5's mixtures of experts: softmax scores with a balancing bias, in a range of layers.
spec_version: 1
model_type: ernie4_5_moe
architectures: [Ernie4_5_MoeForCausalLM]
extends: [parts/decoder, parts/experts, parts/gguf_experts]

config:
  defaults: {num_key_value_heads: 4, rms_norm_eps: 1e-5, max_position_embeddings: 131072, use_bias: false,
             rope_theta: 500000.0, tie_word_embeddings: true, num_experts: 64, num_experts_per_tok: 6,
             moe_intermediate_size: 1536, moe_num_shared_experts: 2, moe_norm_min: 1e-12,
             moe_layer_start_index: 1, moe_layer_end_index: -1, moe_layer_interval: 1}
  aliases: {num_experts: moe_num_experts, num_experts_per_tok: moe_k}
  derived:
    last: $num_hidden_layers if $moe_layer_end_index == -1 else $moe_layer_end_index
    sparse: $moe_layer_start_index <= $layer <= $last and ($layer + 1) % $moe_layer_interval == 0
  constraints:
    $moe_norm_min <= 1e-10: a floor on the sum of the weights is implemented only as a guard against zero

layer:
  mixer: {bias: $use_bias, rope: {layout: interleaved}}
  ffn:
    bias: $use_bias
    match: $sparse
    cases:
      true:
        router: {choice_bias: parameter, renormalize: true, eps: $moe_norm_min}
        shared:
          match: $moe_num_shared_experts
          cases: {true: {width: $moe_intermediate_size * $moe_num_shared_experts, bias: $use_bias}}

head: {bias: $use_bias}

weights:
  safetensors:
    layer:
      ffn:
        choice_bias: [mlp.moe_statics.e_score_correction_bias, mlp.gate.moe_statics.e_score_correction_bias]
    skip: ["*mtp_*"]  # the draft head
  gguf:
    architecture: ernie4_5-moe
    config:
      use_bias: $config.attention_bias
      moe_layer_start_index: $leading_dense_block_count or 0
      moe_layer_interval: $interleave_moe_layer_step
      moe_num_shared_experts: ($shapes['blk.*.ffn_up_shexp.weight'] or [0])[0] // $expert_feed_forward_length
    inert:
      expert_shared_count: older files lack it, so the tensors are measured
    metadata:
      expert_shared_feed_forward_length: $moe_intermediate_size * $moe_num_shared_experts
    cautions:
      not $attention_bias: $remove
      not $use_bias: llama.cpp has no biases in this model
      $sparse or $layer < $moe_layer_start_index: llama.cpp needs experts in every layer after the first that has them
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values: {moe_norm_min: [1e-12, 1e-10], moe_num_shared_experts: [1, 0, 2], moe_layer_end_index: [-1, 1, 2],
           moe_layer_start_index: [0, 1, 2], num_key_value_heads: [1, 2, 3, 4, 6]}
