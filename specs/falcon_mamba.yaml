# Falcon Mamba: mamba, with norms that have no gains on what selects the scan.
spec_version: 1
model_type: falcon_mamba
architectures: [FalconMambaForCausalLM]
extends: mamba

config:
  defaults: {mixer_rms_eps: 1e-6}

layer:
  mixer:
    selection_norm: {weight: false, eps: $mixer_rms_eps}

weights:
  gguf:
    architecture: mamba
    when: $ssm.dt_b_c_rms
    metadata: {ssm.dt_b_c_rms: true}
