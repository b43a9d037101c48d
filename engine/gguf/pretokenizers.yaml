# How a BPE vocabulary cuts text into words, by the name in `tokenizer.ggml.pre`. A file has only the name.
#   names: an export takes the first, from the first entry that behaves as the model's tokenizer does
#   split: regular expressions, applied in turn; each match and each gap is a word
#   whole_words: a word that is a token is taken as it is, whatever the merges would make of it
#   characters: tokens are spelt as SentencePiece spells them, in characters and not in bytes
#   start: the start token is added where the file does not say, or `always`
# llama.cpp only approximates the patterns that see letter case or group digits from the right. These are the models' own.
pretokenizers:
  - names: [gpt-2, phi-2, mpt, olmo, jais, trillion, granite-docling, exaone4, gigachat, a.x-4.0, mellum, modern-bert]
    split:
      - &plain '''s|''t|''re|''ve|''m|''ll|''d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)'
  - names: [smollm, starcoder, refact, command-r, minerva-7b, codeshell, exaone, mellum2]
    split: ['\p{N}', *plain]
  - names: [falcon]
    split: ['[\p{P}$+<=>^~|`]+', *plain, '[0-9]{3}']
  - names: [bloom, poro-chat, gpt3-finnish]
    split:
      - &clauses ' ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+'
  - names: [viking]
    split: [*clauses, '\p{N}']

  - names: [llama-bpe, llama3, llama-v3, falcon3, falcon-h1, midm-2.0, lfm2]
    whole_words: true
    start: true
    split:
      - &threes '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [glm4, glm5]
    whole_words: true
    split: [*threes]
  - names: [dbrx, smaug-bpe, chatglm-bpe]
    split: [*threes]
  - names: [minicpm5]
    whole_words: true
    split: ['\p{N}{1,3}', *threes]
  - names: [k2-horizon]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}\x{200C}\x{200D}]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [jais-2]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s'

  - names: [qwen2, deepseek-r1-qwen, kormo, f2llmv2, domyn-edge, megrez, stablelm2, hunyuan, solar-open, grok-2,
            bailingmoe, bailingmoe2, llada-moe]
    split:
      - &ones '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [laguna]
    split: ['\n+', *ones]
  - names: [qwen35]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [seed-coder]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [ufakzeka]
    split:
      - '[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [exaone-moe]
    split:
      - '(?i:''s|''t|''re|''ve|''m|''ll|''d)|[^\r\n\p{L}\p{N}]?\p{L}(?:\p{M}| ?\p{L})*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]+|\s+(?!\S)|\s+'

  - names: [tekken, pixtral]
    whole_words: true
    start: true
    split:
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [tekken-num3]
    whole_words: true
    start: true
    split:
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
      # Digits go in threes from the right. Cutting off the first one or two does that in linear time.
      - &odd_digits '\A\p{N}{1,2}(?=(?:\p{N}{3})+\z)'
      - '\p{N}{3}'
  - names: [gpt-4o, llama4, kanana2, talkie, minimax-m2]
    split:
      - &cased '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:''s|''t|''re|''ve|''m|''ll|''d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:''s|''t|''re|''ve|''m|''ll|''d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [inkling2]
    whole_words: true
    split: [*cased]
  - names: [tiny_aya, cohere2moe]
    split: ['(?<!\d)\d++\b', *odd_digits, *cased]
  - names: [kimi-k2]
    split:
      - '\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:''s|''t|''re|''ve|''m|''ll|''d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:''s|''t|''re|''ve|''m|''ll|''d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [youtu]
    whole_words: true
    split:
      - '[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}\x{2014}\x{FF1A}\x{FF1B}\x{FF0C}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+|[\x{3105}-\x{312F}]+|[\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}]+'
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:''s|''t|''re|''ve|''m|''ll|''d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:''s|''t|''re|''ve|''m|''ll|''d)?|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'

  - names: [deepseek-coder]
    split: ['[\r\n]', '\s?\p{L}+', '\s?\p{P}+', &eastern '[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+', '\p{N}']
  - names: [deepseek-llm]
    split:
      - '[\r\n]'
      - '\s?[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+'
      - '\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+'
      - '\s+$'
      - *eastern
      - '\p{N}+'
  - names: [deepseek-v3, hunyuan-dense, joyai-llm, hy_v4]
    split:
      - '\p{N}{1,3}'
      - &han_and_kana '[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+'
      - &symbols '[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [spark2_5]
    split:
      - '\p{N}{1,3}'
      - *han_and_kana
      - '[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+'
      - '\p{N}'
  - names: [flint]
    split:
      - '\p{N}{1,3}'
      - *han_and_kana
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:''s|''t|''re|''ve|''m|''ll|''d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:''s|''t|''re|''ve|''m|''ll|''d)?| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  - names: [afmoe]
    split:
      - '\p{N}+'
      - *odd_digits
      - '\p{N}{3}'
      - '[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{8C48}-\x{FAFF}\x{3040}-\x{309F}\x{30A0}-\x{30FF}\x{FF65}-\x{FF9F}\x{2F00}-\x{2FDF}\x{E40}-\x{E7F}\x{E80}-\x{EFF}\x{1780}-\x{17FF}\x{1000}-\x{109F}\x{AA60}-\x{AA7F}\x{A9E0}-\x{A9FF}\x{AC00}-\x{D7AF}\x{1100}-\x{11FF}]+'
      - *symbols
  - names: [superbpe]
    split: ['\p{N}+', *odd_digits, '\p{N}{3}']

  - names: [gemma4]
    characters: true
    start: always
    split: ['\n+']
  - names: [sarvam-moe, domyn-small]
    characters: true
    split: ['\n+']

# The values of `tokenizer.ggml.model` that are BPE, each with the pre-tokenizer that it implies.
bpe_models:
  gpt2:
  gemma4: gemma4

# No key says that an added token swallows the white space after it. As in llama.cpp, `general.name` tells.
swallows_space:
  names: [phi-3, phi3]
  except: [<unk>, <s>, <|endoftext|>]
  needs: [<unk>, <s>, <|endoftext|>, </s>]  # llama.cpp cannot load a file of such a name without them

# A file has room for one end token of each kind, where a model may list several. These control or user-defined tokens end
# an answer too, as in llama.cpp. Some do so only in a vocabulary `with` or `without` certain others.
ends:
  <|endoftext|>:
  <|im_end|>:
  <|ifm|im_end|>:
  <|end_of_text|>:
  <|eot_id|>:
  <|eom_id|>:
  <|eot|>:
  <|end|>: {without: [<|return|>, <|flush|>]}  # there it ends one part of an answer
  <|return|>:
  <|call|>:
  <|calls|>:
  <|flush|>:
  <|observation|>:
  <|user|>: {with: [<|observation|>]}  # there a turn ends where the next begins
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
  </s>: {without: [<end_of_turn>, <turn|>, "<|plamo:eos|>", '<rfl:parameter name="']}  # there it is a tag of HTML
