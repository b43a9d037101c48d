# LongCat-Flash: each layer is two rounds of latent attention and an MLP. Experts read the first MLP's input, and their
# output joins the stream only after the second. Some of the router's choices just pass the input on.
spec_version: 1
model_type: longcat_flash
architectures: [LongcatFlashForCausalLM]

config:
  required: [num_layers, num_attention_heads]
  defaults: {ffn_hidden_size: 12288, hidden_act: silu, rms_norm_eps: 1e-5, attention_bias: false,
             q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
             n_routed_experts: 512, zero_expert_num: 256, moe_topk: 12, expert_ffn_hidden_size: 2048,
             routed_scaling_factor: 6.0, head_dim: 64, rope_theta: 10000000.0, max_position_embeddings: 131072}
  derived:
    num_hidden_layers: $num_layers
    yarn_weight: $rope_parameters.rope_type != default and $rope_parameters.mscale_all_dim
    yarn_gain: 1 + 0.1 * $yarn_weight * log(max($rope_parameters.factor, 1)) if $yarn_weight else 1
  fixed: {router_bias: false, zero_expert_type: identity, mla_scale_q_lora: true, mla_scale_kv_lora: true,
          qk_head_dim: $qk_nope_head_dim + $qk_rope_head_dim}
  constraints:
    $head_dim == $qk_rope_head_dim: head_dim sets how many channels rotate, so it must be qk_rope_head_dim

norm: {block: rms_norm, eps: $rms_norm_eps}

layer:
  mixer: &attention
    norm: before
    block: latent_attention
    heads: $num_attention_heads
    q_rank: $q_lora_rank
    kv_rank: $kv_lora_rank
    key_dim: $qk_nope_head_dim
    rope_dim: $qk_rope_head_dim
    value_dim: $v_head_dim
    bias: $attention_bias
    latent_norm: {eps: 1e-6}
    q_scale: sqrt($hidden_size / $q_lora_rank)
    kv_scale: sqrt($hidden_size / $kv_lora_rank)
    rope: {settings: $rope_parameters, layout: interleaved}
    scores: {factor: $yarn_gain ** 2}
  ffn: &mlp {norm: before, block: gated_mlp, width: $ffn_hidden_size, activation: $hidden_act}
  routed:
    parallel: true
    norm: shared
    output: routed
    block: moe
    experts: $n_routed_experts
    empty_experts: {count: $zero_expert_num}
    width: $expert_ffn_hidden_size
    activation: $hidden_act
    router: {top_k: $moe_topk, scale: $routed_scaling_factor, choice_bias: buffer}
  second_mixer: *attention
  second_ffn: *mlp
  add_routed: {block: identity, input: routed}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm.0
        latent_attention: {prefix: self_attn.0, q_latent: q_a_proj, q_norm: q_a_layernorm, q: q_b_proj,
                           kv_latent+k_rope: kv_a_proj_with_mqa, kv_norm: kv_a_layernorm,
                           k+v: {name: kv_b_proj, ungroup: heads}, out: o_proj}
      ffn: {norm: post_attention_layernorm.0, gate: mlps.0.gate_proj, up: mlps.0.up_proj, down: mlps.0.down_proj}
      routed:
        router: mlp.router.classifier
        choice_bias: mlp.router.e_score_correction_bias
        experts:  # one by one, or stacked
          - {prefix: "mlp.experts.{expert}", gate: gate_proj, up: up_proj, down: down_proj}
          - {prefix: mlp.experts, gate+up: gate_up_proj, down: down_proj}
      second_mixer:
        norm: input_layernorm.1
        latent_attention: {prefix: self_attn.1, q_latent: q_a_proj, q_norm: q_a_layernorm, q: q_b_proj,
                           kv_latent+k_rope: kv_a_proj_with_mqa, kv_norm: kv_a_layernorm,
                           k+v: {name: kv_b_proj, ungroup: heads}, out: o_proj}
      second_ffn: {norm: post_attention_layernorm.1, gate: mlps.1.gate_proj, up: mlps.1.up_proj,
                   down: mlps.1.down_proj}
    skip: [model.mtp.*]

fuzz:
  always: [head_dim, num_key_value_heads]
  values:
    num_layers: [1, 2]
    head_dim: [$qk_rope_head_dim]
    num_key_value_heads: [$num_attention_heads]  # every head has keys of its own, and transformers fails otherwise
