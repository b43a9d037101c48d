# DeepSeek V4.1.
format_version: 1
extends: deepseek_v3_2
calls:
  open: "\n\n<｜DSML｜ calls>\n"
  call: "<｜DSML｜ invoke name=\"{name}\">\n{arguments}</｜DSML｜ invoke>\n"
  close: </｜DSML｜ calls>
arguments:
  string: "<｜DSML｜ parameter name=\"{key}\" string=\"true\">{value}</｜DSML｜ parameter>\n"
  other: "<｜DSML｜ parameter name=\"{key}\" string=\"false\">{value}</｜DSML｜ parameter>\n"
