# How a byte-level BPE vocabulary cuts text into words, by the name in `tokenizer.ggml.pre`. A file has only the name.
#   split: regular expressions, applied in turn; each match and each gap is a word
#   whole_words: a word that is a token is taken as it is, whatever the merges would make of it
#   start: the start token is added, where the file does not say
pretokenizers:
  - names: [gpt-2, phi-2]
    split:
      - &plain '''s|''t|''re|''ve|''m|''ll|''d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)'
  - names: [smollm, starcoder, refact, command-r, minerva-7b]
    split: ['\p{N}', *plain]
  - names: [llama-bpe, llama3, llama-v3, falcon3]
    whole_words: true
    start: true
    split:
      - &threes '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [dbrx, smaug-bpe]
    split: [*threes]
  - names: [qwen2, deepseek-r1-qwen]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [qwen35]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [tekken, pixtral]
    whole_words: true
    start: true
    split:
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [deepseek-coder]
    split: ['[\r\n]', '\s?\p{L}+', '\s?\p{P}+', '[\x{4E00}-\x{9FA5}\x{0800}-\x{4E00}\x{AC00}-\x{D7FF}]+', '\p{N}']

# A file has room for one end token of each kind, where a model may list several. These control or user-defined tokens end
# an answer too, as in llama.cpp. After a name are the tokens beside which it means something else.
ends:
  <|endoftext|>:
  <|im_end|>:
  <|ifm|im_end|>:
  <|end_of_text|>:
  <|eot_id|>:
  <|eom_id|>:
  <|eot|>:
  <|end|>: [<|return|>, <|flush|>]  # there it ends one part of an answer
  <|return|>:
  <|call|>:
  <|calls|>:
  <|flush|>:
  <end_of_turn>:
  <end_of_utterance>:
  <eos>:
  <turn|>:
  <|tool_response>:
  <｜end▁of▁sentence｜>:
  <EOT>:
  _<EOT>:
  "[EOT]":
  "[EOS]":
  "[e~[":
  </s>: [<end_of_turn>, <turn|>, "<|plamo:eos|>", '<rfl:parameter name="']  # there it is a tag of HTML
