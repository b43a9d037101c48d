# Mistral Small 4: latent attention whose queries grow past the original context, and experts chosen by softmax.
spec_version: 1
model_type: mistral4
architectures: [Mistral4ForCausalLM]
extends: [parts/decoder, parts/latent_attention, parts/experts, parts/gguf_expert_groups, parts/gguf_latent_attention]

config:
  defaults: {kv_lora_rank: 256, q_lora_rank: 1024, qk_nope_head_dim: 64, max_position_embeddings: 1048576,
             num_experts: 128, num_experts_per_tok: 4, moe_intermediate_size: 2048, n_shared_experts: 1,
             n_group: 1, topk_group: 1, routed_scaling_factor: 1.0, norm_topk_prob: true, first_k_dense_replace: 0}
  if_null:
    rope_parameters: {rope_type: yarn, rope_theta: 10000.0, factor: 128.0, mscale: 1.0, mscale_all_dim: 1.0,
                      original_max_position_embeddings: 8192, llama_4_scaling_beta: 0.1}
  aliases: {num_experts: [n_routed_experts, num_local_experts]}
  derived:
    sparse: $layer >= $first_k_dense_replace
    rotary_share: $rope_parameters.partial_rotary_factor
  constraints:
    $rope_parameters.rope_type != proportional: proportional rotation is not implemented for this model
    not $rotary_share or int($rotary_share * ($qk_nope_head_dim + $qk_rope_head_dim)) == $qk_rope_head_dim:
      partial_rotary_factor must be the share of a head that qk_rope_head_dim is

layer:
  mixer:
    rope: {partial: true, width: $qk_rope_head_dim}
    scores:
      temperature:
        gain: $rope_parameters.llama_4_scaling_beta
        period: $rope_parameters.original_max_position_embeddings
  ffn:
    bias: false
    match: $sparse
    cases:
      true:
        router:
          groups: {count: $n_group, top_k: $topk_group, best: 2}
          scale: $routed_scaling_factor
        shared: {width: $moe_intermediate_size * $n_shared_experts}

weights:
  gguf:
    architecture: mistral4
    config:
      rope_parameters:
        # The converter leaves the temperature out, so a file that has none gets the published model's.
        llama_4_scaling_beta: 0.1 if $attention.temperature_scale == null else $attention.temperature_scale
        original_max_position_embeddings: &period $rope.scaling.original_context_length or $context_length
    fixed: {expert_gating_func: 1, attention.temperature_length: *period}
    metadata:
      expert_gating_func: 1
      attention.temperature_scale: $rope_parameters.llama_4_scaling_beta
      attention.temperature_length: $rope_parameters.original_max_position_embeddings
      rope.scaling.original_context_length: $rope_parameters.original_max_position_embeddings

fuzz:
  values:
    rope_parameters:  # transformers cannot run without a scaling and the last two keys
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 4, llama_4_scaling_beta: 0.3}
      - {rope_type: linear, rope_theta: 100.0, factor: 2.0,
         partial_rotary_factor: $qk_rope_head_dim / ($qk_nope_head_dim + $qk_rope_head_dim),
         original_max_position_embeddings: 16, llama_4_scaling_beta: 0.8}
      - {type: yarn, factor: 8.0, mscale: 1.0, mscale_all_dim: 0.7, original_max_position_embeddings: 32,
         llama_4_scaling_beta: 0.0}
      - null
  unreachable:
    config.derived.yarn_weight from $rope_parameters.rope_type != default: transformers cannot run without a scaling
