# MiniMax M1: a JSON object on each line.
format_version: 1
thinking: [<think>, </think>]
calls:
  open: "<tool_calls>\n"
  call: "{object}\n"
  close: </tool_calls>
