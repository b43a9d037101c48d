# MiniCPM5.
format_version: 1
thinking: [<think>, </think>]
calls:
  call: <function name="{name}">{arguments}</function>
  separator: "\n"
arguments:
  kind: tagged
  argument: <param name="{key}">{value}</param>
  string: <param name="{key}"><![CDATA[{value}]]></param>
