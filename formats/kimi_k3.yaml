# Kimi K3.
format_version: 1
thinking: [<|open|>think<|sep|>, <|close|>think<|sep|>]
text: [<|open|>response<|sep|>, <|close|>response<|sep|>]
ignore: [<|close|>message<|sep|>]
calls:
  open: <|open|>tools<|sep|>
  call: <|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>
  close: <|close|>tools<|sep|>
arguments:
  kind: tagged
  string: <|open|>argument key="{key}" type="string"<|sep|>{value}<|close|>argument<|sep|>
  other: <|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>
effort:
  variables: [thinking_effort]
  on: {thinking: true}
  off: {thinking: false}
