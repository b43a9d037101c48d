# Function and parameter tags: Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Step 3.5, LFM3.
format_version: 1
mentions: [<tool_call>, <function=, <parameter=]
thinking: [<think>, </think>]
calls:
  call: "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"
  separator: "\n\n"
arguments:
  kind: tagged
  argument: "<parameter={key}>\n{value}\n</parameter>\n"
