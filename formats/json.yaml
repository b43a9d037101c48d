# A JSON object in tags: Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4.
format_version: 1
mentions: [<tool_call>, '"arguments']
thinking: [<think>, </think>]
calls:
  call: "<tool_call>\n{object}\n</tool_call>"
  separator: "\n"
