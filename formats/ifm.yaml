# IFM's K2 Horizon.
format_version: 1
mentions: [<ifm|tool_calls>]
thinking: [<ifm|think>, </ifm|think>]
calls:
  open: "<ifm|tool_calls>\n"
  call: "<ifm|tool_call>{name}\n{arguments}</ifm|tool_call>\n"
  close: </ifm|tool_calls>
arguments:
  kind: tagged
  argument: "<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>{value}</ifm|arg_value>\n"
effort:
  levels: [high]  # the lower ones think between other markers
