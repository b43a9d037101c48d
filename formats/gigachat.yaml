# GigaChat 3.1.
format_version: 1
calls:
  call: <|function_call|>{object}
  parallel: false
