# DeepSeek V3.2.
format_version: 1
extends: deepseek_v3
calls:
  open: "\n\n<｜DSML｜function_calls>\n"
  call: "<｜DSML｜invoke name=\"{name}\">\n{arguments}</｜DSML｜invoke>\n"
  separator: ""
  close: </｜DSML｜function_calls>
arguments:
  kind: tagged
  string: "<｜DSML｜parameter name=\"{key}\" string=\"true\">{value}</｜DSML｜parameter>\n"
  other: "<｜DSML｜parameter name=\"{key}\" string=\"false\">{value}</｜DSML｜parameter>\n"
