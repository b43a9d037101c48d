# A list of Python calls: LFM2 and LFM2.5.
format_version: 1
mentions: [<|tool_list_start|>]
thinking: [<think>, </think>]
calls:
  open: <|tool_call_start|>[
  call: "{name}({arguments})"
  separator: ", "
  close: "]<|tool_call_end|>"
arguments:
  kind: keywords
