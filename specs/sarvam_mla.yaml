# Sarvam-105B: deepseek_v3 with other defaults and spellings.
spec_version: 1
model_type: sarvam_mla
architectures: [SarvamMLAForCausalLM]
extends: deepseek_v3

config:
  defaults: {q_lora_rank: null, first_k_dense_replace: 1, num_nextn_predict_layers: 0, num_experts: 128,
             n_group: 1, topk_group: 1}
  aliases: {n_shared_experts: num_shared_experts}

weights:
  gguf: {architecture: deepseek2, when: false}
