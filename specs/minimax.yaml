# MiniMax-Text-01 and M1: mixtral with lightning attention in most layers. Each residual goes on from the norm.
spec_version: 1
model_type: minimax
architectures: [MiniMaxForCausalLM]
extends: mixtral

config:
  defaults: {full_attn_alpha_factor: 1.0, full_attn_beta_factor: 1.0, linear_attn_alpha_factor: 1.0,
             linear_attn_beta_factor: 1.0, mlp_alpha_factor: 1.0, mlp_beta_factor: 1.0}
  per_layer:
    layer_types: linear_attention if $layer % 2 else full_attention

layer:
  mixer:
    skip_from_norm: true
    match: $layer_types[$layer]
    cases:
      full_attention: {skip_scale: $full_attn_alpha_factor, branch_scale: $full_attn_beta_factor}
      linear_attention:
        block: decaying_linear_attention
        heads: $num_attention_heads
        head_dim: $head_dim
        activation: $hidden_act
        rate_scale: 1 - $layer / ($num_hidden_layers - 1 + 1e-5) + 1e-5
        out_norm: {eps: 1e-6}
        skip_scale: $linear_attn_alpha_factor
        branch_scale: $linear_attn_beta_factor
  ffn: {skip_from_norm: true, skip_scale: $mlp_alpha_factor, branch_scale: $mlp_beta_factor}

weights:
  safetensors:
    layer:
      mixer:
        decaying_linear_attention: {prefix: self_attn, q+k+v: {name: qkv_proj, ungroup: heads}, gate: output_gate,
                                    out_norm: norm, out: out_proj}
    # These follow from the config.
    skip: ["*.rotary_emb.inv_freq", "*.slope_rate", "*.query_decay", "*.key_decay", "*.diagonal_decay"]
  gguf:
    architecture: minimax-01
    config:
      layer_types: linear_attention if $shapes['blk.{layer}.attn_gate.weight'] else full_attention
      full_attn_alpha_factor: $residual_scale
      linear_attn_alpha_factor: $residual_scale
      mlp_alpha_factor: $residual_scale
    metadata:
      residual_scale: $mlp_alpha_factor
      attention.recurrent_layers: $layer_types[$layer] == linear_attention
    vectors: $remove
    names:
      layer:
        mixer:
          permuted: $remove
          decaying_linear_attention: {q+k+v: {name: attn_qkv, ungroup: heads}, gate: attn_gate, out_norm: attn_norm_2,
                                      out: attn_output}
