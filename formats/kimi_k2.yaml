# Kimi K2.
format_version: 1
mentions: [<|tool_calls_section_begin|>]
thinking: [<think>, </think>]
calls:
  open: <|tool_calls_section_begin|>
  call: <|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>
  close: <|tool_calls_section_end|>
  id: functions.{name}:{index}
effort:
  on: {thinking: true}
  off: {thinking: false}
