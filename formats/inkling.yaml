# Typed messages: Inkling.
format_version: 1
thinking: [<|content_thinking|>, <|end_message|>]
interleaved: true
text: [<|content_text|>, <|end_message|>]
next: <|message_model|>
calls:
  call: "{name}<|content_invoke_tool_json|>{\"name\":\"{name}\",\"args\":{arguments}}<|end_message|>"
  separator: <|message_model|>
arguments:
  sorted: true
