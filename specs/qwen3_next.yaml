# Qwen3-Next: the mathematics of qwen3_5_moe, with the DeltaNet's inputs stored key head by key head.
spec_version: 1
model_type: qwen3_next
architectures: [Qwen3NextForCausalLM]
extends: qwen3_5_moe

config:
  section: $remove
  defaults: {num_experts: 512, num_experts_per_tok: 10, norm_topk_prob: true, decoder_sparse_step: 1}
  if_null: {mlp_only_layers: [], outer.tie_word_embeddings: $remove}

layer:
  ffn:
    match: $num_experts > 0 and $layer not in $mlp_only_layers and ($layer + 1) % $decoder_sparse_step == 0
    cases:
      true: {router: {renormalize: $norm_topk_prob}}
      false: {block: gated_mlp, width: $intermediate_size, activation: $hidden_act}

head: $remove

chat: {tool_format: json}

vision: $remove

weights:
  safetensors:
    prefix: model
    layer:
      mixer:
        gated_delta_net:
          q+k+v+gate: {name: in_proj_qkvz, ungroup: key_heads}
          beta+decay: {name: in_proj_ba, ungroup: key_heads}
    skip: [mtp.*]
  gguf:
    architecture: qwen3next
    metadata: {rope.dimension_sections: null}
    names:
      layer:
        mixer:
          gated_delta_net:
            q+k+v+gate: {name: ssm_in, ungroup: key_heads}
            beta+decay: {name: ssm_ba, ungroup: key_heads}
            beta: $remove
            decay: $remove
            permuted: $remove
