"""The tools of a request, and which of them an answer may call."""

from dataclasses import dataclass
from typing import Any, Literal

from specloom.engine.chat.schemas import Schema, alternatives
from specloom.engine.chat.values import Allowance, as_json
from specloom.errors import RequestError, did_you_mean

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20

ParsedCall = dict[str, Any]

_CHOICES = '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or of the type "allowed_tools"'


@dataclass(frozen=True)
class CallDelta:
    """Part of a call that is being written. A broken call never gets its last brace, so no client can run it."""

    id: str
    name: str
    arguments: str  # the next part of their JSON
    first: bool
    end: Literal["complete", "broken"] | None


@dataclass(frozen=True)
class Tools:
    """The tools that an answer may call."""

    parameters: dict[str, Schema]  # by name
    forced: bool = False  # the answer must be a call
    several: bool = True  # it may make more than one
    strict: frozenset[str] = frozenset()

    def is_enforced(self, name: str) -> bool:
        """Whether a grammar holds this tool to its schema. Only strict tools leave the others free."""
        return self.forced or not self.strict or name in self.strict

    def options(self, name: str, key: str | None, work: Allowance, outer: list[Schema] | None = None) -> list[Schema]:
        """The schemas that an argument may fit. Empty if the tool does not declare it, or if `work` is used up.

        With `outer`, they are those of a member of such a value, or of its items if there is no key.
        """
        root = self.parameters[name]
        options = []
        try:
            for whole in outer or alternatives(root, root, work):
                properties = whole.get("properties")
                known = properties if isinstance(properties, dict) else {}
                schema = known.get(key, whole.get("items" if key is None else "additionalProperties", False))
                if schema is not False:
                    options += alternatives(schema, root, work)
        except RequestError:
            return []
        return options


def checked_tools(tools: list[Any]) -> list[Any]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools: there are {len(tools):,}, past the limit of {MAX_TOOLS}.")
    tools = as_json(tools, "tools", MAX_TOOLS_BYTES)
    names = set()
    for index, tool in enumerate(tools):
        name = _name_in(tool)
        if not name:
            raise RequestError(
                f'tools.{index} must be {{"type": "function", "function": {{"name": ...}}}}, not {tool!r:.60}.'
            )
        if name in names:
            raise RequestError(f'tools.{index}: two tools are named "{name:.60}".')
        if not isinstance(tool["function"].get("parameters"), dict | None):
            raise RequestError(f"tools.{index}.function.parameters must be a JSON schema, which is an object.")
        names.add(name)
    return tools


def chosen(tools: list[Any], choice: Any, parallel: bool) -> Tools | None:
    """The tools that `tool_choice` lets the answer call."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    names = list(functions)
    mode = choice
    if name := _name_in(choice):
        names = [name]
        mode = "required"
        parallel = False
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        mode, names = _allowed(choice.get("allowed_tools"))
    elif choice not in ("auto", "none", "required"):
        raise RequestError(f"tool_choice must be {_CHOICES}, not {choice!r:.60}.")
    for name in names:
        if name not in functions:
            raise RequestError(f'tool_choice: "{name:.60}" is not among the tools.{did_you_mean(name, functions)}')
    if mode == "required" and not names:
        raise RequestError('tool_choice is "required", but there are no tools.')
    if mode == "none" or not names:
        return None
    parameters = {name: functions[name].get("parameters") or {"properties": {}} for name in names}
    strict = frozenset(name for name in names if functions[name].get("strict") is True)
    return Tools(parameters, mode == "required", parallel, strict)


def _allowed(allowed: Any) -> tuple[str, list[str]]:
    if isinstance(allowed, dict) and allowed.get("mode") in ("auto", "required"):
        listed = allowed.get("tools")
        if isinstance(listed, list) and len(listed) <= MAX_TOOLS and all(map(_name_in, listed)):
            return allowed["mode"], [tool["function"]["name"] for tool in listed]
    raise RequestError(
        f'tool_choice.allowed_tools needs a "mode", "auto" or "required", and its "tools", unlike {allowed!r:.60}.'
    )


def _name_in(tool: Any) -> str | None:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return None
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
