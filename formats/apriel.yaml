# A JSON array in tags: Apriel.
format_version: 1
thinking: ["Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"]
ignore: ["[END FINAL RESPONSE]"]
calls:
  open: <tool_calls>[
  call: "{object}"
  separator: ", "
  close: "]</tool_calls>"
