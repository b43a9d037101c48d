# VaultGemma: Gemma 2 with no norms after the branches.
spec_version: 1
model_type: vaultgemma
architectures: [VaultGemmaForCausalLM]
extends: gemma2

config:
  fixed: $remove

layer:
  mixer: {norm: before}
  ffn: {norm: before}
