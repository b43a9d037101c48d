# As xml, with no line breaks around a value: MiMo.
format_version: 1
extends: xml
arguments:
  argument: "<parameter={key}>{value}</parameter>\n"
