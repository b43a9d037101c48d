# Functionary 3.1.
format_version: 1
stop: [<|eom_id|>]
calls:
  call: <function={name}>{arguments}</function>
