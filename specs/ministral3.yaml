# Ministral 3 and Devstral 2: llama with yarn, and queries that grow past the original context.
spec_version: 1
model_type: ministral3
architectures: [Ministral3ForCausalLM]
extends: [parts/decoder, parts/gguf_rope_table]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, sliding_window: null,
             max_position_embeddings: 262144}
  if_null:
    rope_parameters: {rope_type: yarn, rope_theta: 1000000.0, factor: 16.0, mscale: 1.0, mscale_all_dim: 1.0,
                      original_max_position_embeddings: 16384, llama_4_scaling_beta: 0.1}

layer:
  mixer:
    bias: false
    window: $sliding_window
    scores:
      temperature:
        gain: $rope_parameters.llama_4_scaling_beta
        period: $rope_parameters.original_max_position_embeddings or $max_position_embeddings
  ffn: {bias: false}

weights:
  gguf:
    architecture: mistral3
    when: $attention.temperature_scale != null  # llama reads the others
    config:
      rope_parameters:
        llama_4_scaling_beta: $attention.temperature_scale or 0.0
        original_max_position_embeddings: $rope.scaling.original_context_length or $context_length
        mscale: 1.0
        mscale_all_dim: $rope.scaling.yarn_log_multiplier or null
    metadata:
      attention.temperature_scale: $rope_settings.llama_4_scaling_beta
      rope.scaling.original_context_length: $rope_settings.original_max_position_embeddings
      rope.scaling.yarn_log_multiplier: $rope_settings.mscale and $rope_settings.mscale_all_dim

fuzz:
  values:
    rope_parameters:  # transformers cannot run without the last two keys
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 4, llama_4_scaling_beta: 0.3}
      - {rope_theta: 100.0, original_max_position_embeddings: 16, llama_4_scaling_beta: 0.8}
      - {type: yarn, factor: 8.0, mscale: 1.0, mscale_all_dim: 0.7, original_max_position_embeddings: 32,
         llama_4_scaling_beta: 0.0}
      - null
  unreachable:
    layer.mixer.scores.temperature.period from $max_position_embeddings:
      transformers cannot run without the original length
