# Command R7B, Command A and their successors.
format_version: 1
mentions: [<|START_ACTION|>]
thinking: [<|START_THINKING|>, <|END_THINKING|>]
text: [<|START_RESPONSE|>, <|END_RESPONSE|>]
ignore: [<|START_TEXT|>, <|END_TEXT|>]
calls:
  open: "<|START_ACTION|>[\n"
  call: '    {"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}'
  separator: ",\n"
  close: "\n]<|END_ACTION|>"
effort:
  on: {reasoning: true, enable_thinking: true}
  off: {reasoning: false, enable_thinking: false}
