# MiniMax M2.
format_version: 1
mentions: ["<minimax:tool_call>"]
thinking: [<think>, </think>]
calls:
  open: "<minimax:tool_call>\n"
  call: "<invoke name=\"{name}\">\n{arguments}</invoke>\n"
  close: </minimax:tool_call>
arguments:
  kind: tagged
  argument: "<parameter name=\"{key}\">{value}</parameter>\n"
