# Messages on channels: gpt-oss, LLM-jp 4.1. The recipient may stand before the channel or after it.
format_version: 1
mentions: [<|channel|>, <|message|>]
thinking: [<|channel|>analysis<|message|>, <|end|>]
interleaved: true
text: [<|channel|>final<|message|>, <|end|>]
next: <|start|>assistant
ignore:
  - <|channel|>commentary<|message|>
  - <|channel|>final <|constrain|>json<|message|>
  - <|channel|>final <|constrain|>JSON<|message|>
stop: [<|call|>, <|return|>]
calls:
  call:
    - "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
    - "<|channel|>commentary to=functions.{name} json<|message|>{arguments}"
    - "<|channel|>commentary to=functions.{name}<|message|>{arguments}"
    - "<|channel|>analysis to=functions.{name} <|constrain|>json<|message|>{arguments}"
    - "<|channel|>analysis to=functions.{name} code<|message|>{arguments}"
    - "<|channel|>analysis to=functions.{name}<|message|>{arguments}"
    - " to=functions.{name}<|channel|>commentary <|constrain|> json<|message|>{arguments}"
    - " to=functions.{name}<|channel|>commentary json<|message|>{arguments}"
    - " to=functions.{name}<|channel|>commentary<|message|>{arguments}"
  parallel: false
effort:
  levels: [low, medium, high]
