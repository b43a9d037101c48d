# Apertus.
format_version: 1
thinking: [<|inner_prefix|>, <|inner_suffix|>]
calls:
  open: <|tools_prefix|>[
  call: '{"{name}": {arguments}}'
  separator: ", "
  close: "]"
stop: [<|tools_suffix|>]
