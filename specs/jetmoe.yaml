# JetMoE: experts in attention as well as in the MLP. Each mixture has one bias, on its sum.
spec_version: 1
model_type: jetmoe
architectures: [JetMoeForCausalLM, JetMoEForCausalLM]

config:
  defaults: {num_key_value_heads: 16, kv_channels: 128, intermediate_size: 5632, activation_function: silu,
             num_local_experts: 8, num_experts_per_tok: 2, rms_norm_eps: 1e-6, max_position_embeddings: 4096,
             tie_word_embeddings: true}
  aliases: {kv_channels: head_dim}

norm: {block: rms_norm, eps: 1e-6}  # transformers gives rms_norm_eps to the final norm alone
final_norm: {eps: $rms_norm_eps}

layer:
  mixer:
    norm: before
    block: expert_attention
    experts: $num_local_experts
    router: {top_k: $num_experts_per_tok, renormalize: true}
    kv_heads: $num_key_value_heads
    head_dim: $kv_channels
    rope: {settings: $rope_parameters}
    sum_bias: true
  ffn:
    norm: before
    block: moe
    experts: $num_local_experts
    width: $intermediate_size
    activation: $activation_function
    router: {top_k: $num_experts_per_tok, renormalize: true}
    sum_bias: true

training: {balance: aux_loss_coef}

weights:
  safetensors:
    prefix: [model, ""]
    embedding: embed_tokens
    final_norm: norm
    head: /lm_head
    layer:
      prefix: layers.{layer}
      mixer:
        norm: input_layernorm
        router: self_attention.experts.router.layer
        q: self_attention.experts.input_linear
        k+v: self_attention.kv_proj
        out: self_attention.experts.output_linear
        sum_bias: self_attention.experts.bias
      ffn:
        norm: post_attention_layernorm
        router: mlp.router.layer
        experts: {gate+up: mlp.input_linear, down: mlp.output_linear}
        sum_bias: mlp.bias
