# RWKV-4: a decaying average in place of attention, with every projection reading two neighbouring tokens.
spec_version: 1
model_type: rwkv
architectures: [RwkvForCausalLM]

config:
  defaults: {layer_norm_epsilon: 1e-5, rescale_every: 6, max_position_embeddings: 1024}
  aliases: {max_position_embeddings: context_length}
  if_null: {attention_hidden_size: $hidden_size, intermediate_size: 4 * $hidden_size}
  derived:  # the stream is halved every few layers, to fit float16, and later branches are scaled to match
    scale_before: 0.5 ** ($layer // $rescale_every) if $rescale_every > 0 else 1
    scale_after: 0.5 ** (($layer + 1) // $rescale_every) if $rescale_every > 0 else 1

norm: {block: layer_norm, eps: $layer_norm_epsilon}

embedding: {norm: true}

layer:
  mixer: {norm: before, block: decaying_average, width: $attention_hidden_size, branch_scale: $scale_before}
  ffn:
    norm: before
    block: shifted_mlp
    width: $intermediate_size
    activation: relu2
    branch_scale: $scale_after
    skip_scale: $scale_after / $scale_before

final_norm: {eps: 1e-5}

weights:
  safetensors:
    prefix: [rwkv, ""]
    embedding: embeddings
    embedding_norm: blocks.0.pre_ln
    final_norm: ln_out
    head: /head
    layer:
      prefix: blocks.{layer}
      mixer:
        norm: ln1
        decaying_average: {prefix: attention, k: key, v: value, gate: receptance, k_mix: time_mix_key,
                           v_mix: time_mix_value, gate_mix: time_mix_receptance, log_rate: time_decay,
                           bonus: time_first, out: output}
      ffn:
        norm: ln2
        shifted_mlp: {prefix: feed_forward, up: key, gate: receptance, up_mix: time_mix_key,
                      gate_mix: time_mix_receptance, down: value}

fuzz:
  values: {rescale_every: [2, 0, 1, 3]}
