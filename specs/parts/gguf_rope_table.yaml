# Over parts/gguf, for an architecture in which llama.cpp takes Llama 3's rotary scaling as a table.
spec_version: 1

weights:
  gguf:
    vectors:
      rope_freqs.weight: rope_divisors($rope_settings, $rotary_width) if $rope_settings.rope_type == llama3 else null
