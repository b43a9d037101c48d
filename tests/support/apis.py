"""One conversation in each of the three APIs, through its makers' own client, whose types check what is returned."""

import json
from dataclasses import dataclass, field

import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

_MESSAGES_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
_RESPONSES_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list  # of a name and its arguments, as JSON text where the API gives that
    end: str
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    new_tokens: int = field(default=0, compare=False)


class Api:
    """`tools` are as chat completions takes them. `on_arguments` is told each part of a streamed call's arguments."""

    def __init__(self, server, stream=False, system=None, tools=(), on_arguments=lambda text: None):
        self.server = server
        self.stream = stream
        self.system = system
        self.functions = [tool["function"] for tool in tools]
        self.on_arguments = on_arguments
        self.history = []
        self.ids = []  # of the last turn's calls

    def say(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return self.ask(**options)

    @classmethod
    def body(cls, text="Hi", /, **fields):
        return {"messages": [{"role": "user", "content": text}], **fields}


class Chat(Api):
    route = "/v1/chat/completions"
    limit = "max_tokens"
    stopped, called, cut = "stop", "tool_calls", "length"

    def give(self, *results):
        for identifier, text in zip(self.ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": identifier, "content": text})
        return self.ask()

    def ask(self, **options):
        api = self.server.client.chat.completions
        system = [{"role": "system", "content": self.system}] if self.system else []
        tools = [{"type": "function", "function": function} for function in self.functions]
        options = {"model": "tiny", "messages": system + self.history, "tools": tools, **options}
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in api.create(stream=True, stream_options={"include_usage": True}, **options):
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
                for call in (chunk.choices and chunk.choices[0].delta.tool_calls) or ():
                    self.on_arguments(call.function.arguments)
            done = state.current_completion_snapshot
        else:
            done = ChatCompletion.model_validate_json(api.with_raw_response.create(**options).text, strict=True)
        (choice,) = done.choices
        message = choice.message
        self.history.append(message)
        self.ids = [call.id for call in message.tool_calls or ()]
        return Turn(
            getattr(message, "reasoning_content", None) or "",
            message.content or "",
            [(call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls or ()],
            choice.finish_reason,
            done.usage.prompt_tokens,
            done.usage.prompt_tokens_details.cached_tokens,
            done.usage.completion_tokens,
        )


class Messages(Api):
    route = "/v1/messages"
    limit = "max_tokens"
    stopped, called, cut = "end_turn", "tool_use", "max_tokens"

    def give(self, *results):
        pairs = zip(self.ids, results, strict=True)
        return self.say([{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in pairs])

    def request(self):
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in self.functions]
        return {"model": "tiny", "messages": self.history, "tools": tools, "system": self.system or []}

    def ask(self, **options):
        api = self.server.anthropic.messages
        options = self.request() | {"max_tokens": 1000} | options
        if self.stream:
            with api.stream(**options) as stream:
                for event in stream:
                    if event.type == "input_json":
                        self.on_arguments(event.partial_json)
                    elif event.type.startswith(("message_", "content_block_")) and not event.type.endswith("_stop"):
                        _MESSAGES_EVENT.validate_python(event.to_dict(), strict=True)
                done = stream.get_final_message()
        else:
            done = api.create(**options)
            Message.model_validate(done.to_dict(), strict=True)
        self.last = done
        self.history.append({"role": "assistant", "content": done.content})
        calls = [block for block in done.content if block.type == "tool_use"]
        self.ids = [call.id for call in calls]
        usage = done.usage
        return Turn(
            "".join(block.thinking for block in done.content if block.type == "thinking"),
            "".join(block.text for block in done.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            done.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
        )


class Responses(Api):
    route = "/v1/responses"
    limit = "max_output_tokens"
    stopped, called, cut = "completed", "completed", "incomplete"

    @classmethod
    def body(cls, text="Hi", /, **fields):
        return {"input": text, **fields}

    def give(self, *results):
        for identifier, text in zip(self.ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": identifier, "output": text})
        return self.ask()

    def ask(self, **options):
        api = self.server.client.responses
        tools = [{"type": "function", **function} for function in self.functions]
        options = {"model": "tiny", "instructions": self.system, "input": self.history, "tools": tools, **options}
        if self.stream:
            with api.stream(**options) as stream:
                for number, event in enumerate(stream):
                    assert event.sequence_number == number
                    if event.type == "response.function_call_arguments.delta":
                        self.on_arguments(event.delta)
            done = event.response
        else:
            done = Response.model_validate_json(api.with_raw_response.create(**options).text, strict=True)
        self.last = done
        self.history += done.output
        calls = [item for item in done.output if item.type == "function_call"]
        self.ids = [call.call_id for call in calls]
        return Turn(
            "".join(part.text for item in done.output if item.type == "reasoning" for part in item.content),
            done.output_text,
            [(call.name, _parsed(call.arguments)) for call in calls],
            done.status,
            done.usage.input_tokens,
            done.usage.input_tokens_details.cached_tokens,
            done.usage.output_tokens,
        )


def checked_responses_event(event):
    return _RESPONSES_EVENT.validate_json(json.dumps(event), strict=True)


def _parsed(arguments):
    """None if they are not JSON."""
    try:
        return json.loads(arguments)
    except ValueError:
        return None
