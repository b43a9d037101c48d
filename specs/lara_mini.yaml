# Lara Mini: Gated DeltaNet, rotary sliding attention, and full attention with no positions, with experts.
spec_version: 1
model_type: lara_mini
architectures: [LaraMiniForCausalLM]
extends: qwen3_5_moe

config:
  section: $remove
  required: [num_attention_heads]
  defaults: {num_key_value_heads: 4, head_dim: 128, sliding_window: 512, linear_num_key_heads: 8,
             linear_num_value_heads: 16, num_experts: 128, num_experts_per_tok: 4, norm_topk_prob: true,
             max_position_embeddings: 131072, tie_word_embeddings: true, partial_rotary_factor: $remove}
  if_null: $remove
  per_layer:
    layer_types: linear_attention if $layer % 5 in [0, 2] else
                 full_attention if $layer % 5 == 3 else sliding_attention
  fixed: $remove

norm: {zero_centered: false}

layer:
  mixer:
    match: $layer_types[$layer]
    cases:
      full_attention: {rope: null, output_gate: null}
      sliding_attention:
        block: attention
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        bias: $attention_bias
        qk_norm: per_head
        rope: {settings: $rope_parameters}
        window: $sliding_window
  ffn: {router: {renormalize: $norm_topk_prob}, shared: {output_gate: false}}

head: $remove

chat: $remove

vision: $remove

weights:
  safetensors:
    prefix: [model, ""]
    layer:
      mixer:
        gated_delta_net: {q+k+v+gate+beta+decay: in_proj, out_norm: [out_norm, norm]}
        attention: {q: q_proj}
    skip: $remove
