# Mistral Small 3.2 and later, Devstral, Ministral 3.
format_version: 1
mentions: ["[TOOL_CALLS]", "[ARGS]"]
thinking: ["[THINK]", "[/THINK]"]
calls:
  call:
    - "[TOOL_CALLS]{name}[ARGS]{arguments}"
    - "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"
  id: "{id}"
