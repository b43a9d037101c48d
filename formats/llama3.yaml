# The whole answer is a JSON object: Llama 3.1 to 3.3.
format_version: 1
mentions: [<|start_header_id|>, ipython]
thinking: [<think>, </think>]
stop: [<|eom_id|>]
calls:
  call: ["{object}", "<|python_tag|>{object}"]
  arguments_key: parameters
  parallel: false
