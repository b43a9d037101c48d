# Solar Open.
format_version: 1
thinking: [<|think|>, <|end|>]
interleaved: true
text: [<|content|>, <|end|>]
next: <|begin|>assistant
stop: [<|calls|>]
calls:
  open: <|tool_calls|>
  call: <|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>{arguments}<|tool_call:end|>
