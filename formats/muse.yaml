# Each message has a recipient: Muse Glimmer and Muse Spark.
format_version: 1
mentions: ["<atem:function_calls>"]
thinking: [" to=self<|message|>", <|eom|>]
interleaved: true
text: [" to=user<|message|>", <|eom|>]
next: <|start|>assistant
ignore: [to=commentary<|message|>]
calls:
  call: " to={name}<|message|><atem:function_calls>\n<atem:invoke name=\"{name}\">\n{arguments}</atem:invoke>\n</atem:function_calls>"
  separator: <|eom|><|start|>assistant
arguments:
  kind: tagged
  argument: "<atem:parameter name=\"{key}\">{value}</atem:parameter>\n"
effort:
  variables: [reasoning_effort, reasoning_strength]
  levels: [minimal, low, medium, high, xhigh]
  off: {disable_reasoning: true}
