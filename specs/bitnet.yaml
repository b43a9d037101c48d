# BitNet b1.58 with unquantised weights: llama with a norm before each branch's last projection.
spec_version: 1
model_type: bitnet
architectures: [BitNetForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 5, hidden_act: relu2, rms_norm_eps: 1e-5, rope_theta: 500000.0}
  constraints:
    $head_dim * $num_attention_heads == $hidden_size: the heads must add up to the hidden size

layer:
  mixer: {out_norm: true}
  ffn: {out_norm: true, bias: false}

weights:
  safetensors:
    layer:
      mixer: {out_norm: self_attn.attn_sub_norm}
      ffn: {out_norm: mlp.ffn_sub_norm}

fuzz:
  values: {head_dim: [$hidden_size // $num_attention_heads]}
