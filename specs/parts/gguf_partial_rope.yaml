# Over parts/gguf, for heads of which only a part rotates. GGUF counts those channels, where a config gives a share.
spec_version: 1

weights:
  gguf:
    config:
      _rotary_width: $rope.dimension_count or $config.head_dim
      _share: $config._rotary_width / $config.head_dim
      # Where the product would round down, the share is raised by half a channel.
      partial_rotary_factor: $config._share if int($config.head_dim * $config._share) == $config._rotary_width
        else ($config._rotary_width + 0.5) / $config.head_dim
    fixed: {rope.dimension_count: $remove}
    derived:
      rotary_width: int($head_width * ($rope_settings.partial_rotary_factor or 1))
    cautions:
      $rotary_width % 2 == 0: llama.cpp cannot rotate an odd count of channels
