# Over parts/gguf, for sliding layers. A file lists them, or else the last of every `_period` layers sees everything.
spec_version: 1

weights:
  gguf:
    config:
      sliding_window: $attention.sliding_window or null
      _period: 4
      _slides: $attention.sliding_window_pattern[$layer]
        if $attention.sliding_window_pattern and not is_number($attention.sliding_window_pattern)
        else ($layer + 1) % ($attention.sliding_window_pattern or $config._period)
      layer_types: sliding_attention if $config.sliding_window and $config._slides[$layer] else full_attention
    metadata:
      attention.sliding_window_pattern: $layer_types[$layer] == sliding_attention
