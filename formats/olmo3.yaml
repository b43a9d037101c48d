# A Python call on each line: OLMo 3.
format_version: 1
mentions: [<function_calls>, <functions>]
thinking: [<think>, </think>]
calls:
  open: <function_calls>
  call: "{name}({arguments})"
  separator: "\n"
  close: </function_calls>
arguments:
  kind: keywords
