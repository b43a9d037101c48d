# DeepSeek V4.
format_version: 1
extends: deepseek_v3_2
calls:
  open: "\n\n<｜DSML｜tool_calls>\n"
  close: </｜DSML｜tool_calls>
effort:
  levels: [medium, high, max]
