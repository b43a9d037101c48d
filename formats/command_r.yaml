# Command R and R+.
format_version: 1
calls:
  open: "\nAction:\n```json\n[\n"
  call: "    {\n        \"tool_name\": \"{name}\",\n        \"parameters\": {arguments}\n    }"
  separator: ",\n"
  close: "\n]```"
