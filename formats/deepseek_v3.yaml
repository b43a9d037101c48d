# DeepSeek V3 and R1, and the models distilled from R1.
format_version: 1
mentions: [<｜tool▁calls▁begin｜>, "```json"]
thinking: [<think>, </think>]
calls:
  open: <｜tool▁calls▁begin｜>
  call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
  separator: "\n"
  close: <｜tool▁calls▁end｜>
effort:
  on: {thinking: true, enable_thinking: true}
  off: {thinking: false, enable_thinking: false}
