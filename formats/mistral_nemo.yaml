# A JSON array: Mistral Nemo, and Mistral 7B v0.3.
format_version: 1
extends: mistral
mentions: ["[TOOL_CALLS]"]
calls:
  open: "[TOOL_CALLS] ["
  call: "{object}"
  separator: ", "
  close: "]"
