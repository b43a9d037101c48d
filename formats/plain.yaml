# For a template that has no form of its own. It also takes the slips that untrained models make.
format_version: 1
extends: json
calls:
  call:
    - "<tool_call>\n{object}\n</tool_call>"
    - "<tool_call>\n[{object}]\n</tool_call>"
    - "{object}"
