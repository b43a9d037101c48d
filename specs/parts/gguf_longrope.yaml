# Over parts/gguf, for an architecture in which llama.cpp takes longrope's two tables.
spec_version: 1

weights:
  gguf:
    derived:
      rope_is_long: $rope_settings.rope_type == longrope
      first_context: $rope_settings.original_max_position_embeddings or $max_position_embeddings
      longrope_gain: $rope_settings.attention_factor or sqrt(1 +
        log(max($rope_settings.factor or $max_position_embeddings / $first_context, 1), max($first_context, 2)))
    metadata:
      rope.scaling.original_context_length: $first_context
      rope.scaling.attn_factor: $longrope_gain if $rope_is_long else null
    vectors:
      rope_factors_long.weight: $rope_settings.long_factor if $rope_is_long else null
      rope_factors_short.weight: $rope_settings.short_factor if $rope_is_long else null
