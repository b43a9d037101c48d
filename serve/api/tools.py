"""Tools of every kind as functions, which are all that a chat template knows."""

import json
import re
from typing import Any, Literal, NamedTuple

from specloom.serve.api.errors import Json
from specloom.serve.api.nodes import Node

_INPUT = "input"  # the one parameter of a custom tool's function
_OPENING = f'{{"{_INPUT}": "'
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\[^u])*+')  # of a JSON string
_DEFAULT_NAMESPACE = "functions"

Kind = Literal["function", "custom", "search"]


class Tool(NamedTuple):
    """As its client knows it."""

    kind: Kind
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        """The name that the model calls it by. Some formats give a dot a meaning of their own."""
        return self.name if self.namespace in (None, _DEFAULT_NAMESPACE) else f"{self.namespace}__{self.name}"


class Toolbox:
    """The tools of one request."""

    def __init__(self) -> None:
        self.functions: list[Json] = []  # as the engine takes them
        self._tools: dict[str, Tool] = {}  # by the name of the function

    def __contains__(self, tool: Tool) -> bool:
        return self._tools.get(tool.function) == tool

    def called(self, function: str) -> Tool:
        return self._tools.get(function) or Tool("function", function)

    def add(self, tool: Tool, description: str | None, parameters: Json | None, strict: bool | None = None) -> None:
        fields = {"name": tool.function, "description": description, "parameters": parameters, "strict": strict or None}
        function = {key: value for key, value in fields.items() if value is not None}
        self.functions.append({"type": "function", "function": function})
        self._tools[tool.function] = tool

    def add_custom(self, tool: Tool, description: str | None, grammar: Node) -> None:
        """It takes free text. The model is shown the grammar of that text, but is not held to it."""
        about = "The tool's whole input, as plain text."
        if definition := grammar.get("definition", str):
            about += f" It must match this {grammar.choice('syntax', 'lark', 'regex')} grammar:\n{definition}"
        properties = {_INPUT: {"type": "string", "description": about}}
        self.add(tool, description, {"type": "object", "properties": properties, "required": [_INPUT]})


def named(tool: Tool) -> Json:
    """As `tool_choice` names it."""
    return {"type": "function", "function": {"name": tool.function}}


def past_call(identifier: str | None, tool: Tool, arguments: Any) -> Json:
    """For an assistant's message. The `arguments` of a custom tool are its input."""
    function = {"name": tool.function, "arguments": {_INPUT: arguments} if tool.kind == "custom" else arguments}
    return {"id": identifier, "type": "function", "function": function}


class CustomInput:
    """Takes a custom tool's input out of its function's arguments, while they are being written."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._unread = ""  # the opening, or part of an escape
        self._state: Literal["opening", "input", "other"] = "opening"
        self._given = 0  # characters

    def add(self, arguments: str) -> str:
        self._arguments.append(arguments)
        if self._state == "other":
            return ""
        self._unread += arguments
        if self._state == "opening":
            if not self._unread.startswith(_OPENING):
                self._state = "opening" if _OPENING.startswith(self._unread) else "other"
                return ""
            self._unread = self._unread.removeprefix(_OPENING)
            self._state = "input"
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        if self._unread.startswith('"'):
            self._state = "other"
        text = json.loads(f'"{whole[0]}"')
        self._given += len(text)
        return text

    def finish(self) -> str:
        """The rest, once the call is complete. If the model left the parameter out, the tool gets all it wrote."""
        arguments = "".join(self._arguments)
        text = json.loads(arguments).get(_INPUT)
        return text[self._given :] if isinstance(text, str) else arguments
