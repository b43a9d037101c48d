# As lfm, for the templates that put a string in single quotes without escaping it.
format_version: 1
extends: lfm
arguments:
  quote: "'"
