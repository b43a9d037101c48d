# A name, then keys and values in tags: GLM 4.5 and later, Laguna, Ling 3, Spark 2.5.
format_version: 1
mentions: [<tool_call>, <arg_key>, <arg_value>]
thinking: ["\n<think>", </think>]
stop: [<|observation|>]
calls:
  call: "<tool_call>{name}\n{arguments}</tool_call>"
  separator: "\n"
arguments:
  kind: tagged
  argument: "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
