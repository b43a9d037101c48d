# MiniMax M3.
format_version: 1
mentions: ["]<]minimax[>["]
thinking: ["<mm:think>", "</mm:think>"]
ignore: ["</mm:think>"]  # an answer with no thinking begins with it
calls:
  open: "]<]minimax[>[<tool_call>\n"
  call: "]<]minimax[>[<invoke name=\"{name}\">{arguments}]<]minimax[>[</invoke>\n"
  close: "]<]minimax[>[</tool_call>"
arguments:
  kind: nested
  element: ["]<]minimax[>[<{key}>", "]<]minimax[>[</{key}>"]
effort:
  on: {thinking_mode: enabled}
  off: {thinking_mode: disabled}
