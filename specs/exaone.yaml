# EXAONE 3, 3.5 and Deep: llama under other names.
spec_version: 1
model_type: exaone
architectures: [ExaoneForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 8, rms_norm_eps: 1e-5, rope_theta: 500000.0, max_position_embeddings: 4096}
  aliases: {num_hidden_layers: num_layers, rms_norm_eps: layer_norm_epsilon, hidden_act: activation_function}

weights:
  safetensors:
    prefix: [transformer, model]
    embedding: [wte, embed_tokens]
    final_norm: [ln_f, norm]
    layer:
      prefix: ["h.{layer}", "layers.{layer}"]
      mixer:
        norm: [ln_1, input_layernorm]
        attention:
          prefix: [attn.attention, self_attn]
          q: q_proj
          k: k_proj
          v: v_proj
          out: [out_proj, o_proj]
      ffn:
        norm: [ln_2, post_attention_layernorm]
        gate: [mlp.c_fc_0, mlp.gate_proj]
        up: [mlp.c_fc_1, mlp.up_proj]
        down: [mlp.c_proj, mlp.down_proj]
  gguf:
    architecture: exaone
    config: {rms_norm_eps: $attention.layer_norm_rms_epsilon or $attention.layer_norm_epsilon}
    cautions:
      not ($attention_bias or $mlp_bias): llama.cpp has no biases here
    names: {layer: {mixer: {permuted: $remove}}}
