# A JSON array in tags: Nemotron Nano 2.
format_version: 1
thinking: [<think>, </think>]
calls:
  open: <TOOLCALL>[
  call: "{object}"
  separator: ", "
  close: "]</TOOLCALL>"
