# Seed-OSS.
format_version: 1
extends: xml_compact
mentions: ["<seed:tool_call>"]
thinking: ["<seed:think>", "</seed:think>"]
calls:
  call: "<seed:tool_call>\n<function={name}>\n{arguments}</function>\n</seed:tool_call>"
effort:
  off: {thinking_budget: 0}
