# DeepSeek V3.1.
format_version: 1
extends: deepseek_v3
mentions: [<｜tool▁calls▁begin｜>]
calls:
  call: "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>"
  separator: ""
