# Tencent's Hy3.
format_version: 1
thinking: ["<think:opensource>", "</think:opensource>"]
calls:
  open: "<tool_calls:opensource>\n"
  call: "<tool_call:opensource>{name}<tool_sep:opensource>\n{arguments}</tool_call:opensource>\n"
  close: "</tool_calls:opensource>"
arguments:
  kind: tagged
  argument: "<arg_key:opensource>{key}</arg_key:opensource>\n<arg_value:opensource>{value}</arg_value:opensource>\n"
effort:
  off: {reasoning_effort: no_think}
