# Gemma 4.
format_version: 1
mentions: [<|channel>, <channel|>]
thinking: ["<|channel>thought\n", <channel|>]
interleaved: true
stop: [<|tool_response>]
calls:
  call: "<|tool_call>call:{name}{arguments}<tool_call|>"
arguments:
  kind: bare_keys
  quote: <|"|>
  sorted: true
