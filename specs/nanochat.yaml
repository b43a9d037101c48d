# nanochat: norms with nothing to learn, squared ReLU, rotation the other way, and capped logits.
spec_version: 1
model_type: nanochat
architectures: [NanoChatForCausalLM]
extends: parts/decoder

config:
  defaults: {hidden_act: relu2, final_logit_softcapping: 15.0}

norm: {weight: false}
embedding: {norm: true}

layer:
  mixer: {qk_norm: {after_rope: true}, rope: {reversed: true}}
  ffn: {block: mlp, width: $intermediate_size, activation: $hidden_act}

head: {soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    layer:
      ffn: {up: mlp.fc1, down: mlp.fc2}
