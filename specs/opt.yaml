# OPT and Galactica. OPT-350M has its norms after the sums, and a table narrower than the model.
spec_version: 1
model_type: opt
architectures: [OPTForCausalLM]
extends: [parts/plain_decoder, parts/fairseq_names]

config:
  required: [num_attention_heads, ffn_dim]
  defaults: {activation_function: relu, word_embed_proj_dim: null, enable_bias: true,
             do_layer_norm_before: true, layer_norm_elementwise_affine: true, _remove_final_layer_norm: false}
  derived: {placement: before if $do_layer_norm_before else after_sum}

norm: {eps: 1e-5, weight: $layer_norm_elementwise_affine}
embedding: {width: $word_embed_proj_dim, learned_positions: {offset: 2}}

layer:
  mixer: {norm: $placement, bias: $enable_bias}
  ffn: {norm: $placement, width: $ffn_dim, bias: $enable_bias}

final_norm: $do_layer_norm_before and not $_remove_final_layer_norm

weights:
  safetensors:
    prefix: [model.decoder, decoder]
    embedding_projection: project_in
    head_projection: project_out
    final_norm: final_layer_norm
    layer: {mixer: {sum_norm: self_attn_layer_norm}, ffn: {sum_norm: final_layer_norm}}
    skip: ["*decoder.version"]
