"""The tools of a request, and reading a call to one."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from specloom.engine.chat.schemas import Schema, admits, alternatives, parse_argument, work_allowance
from specloom.engine.chat.values import Allowance, as_json, read_value
from specloom.errors import RequestError, did_you_mean

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20

ParsedCall = dict[str, Any]

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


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
    form: str  # "json" or "xml"
    forced: bool  # the answer must be a call
    several: bool  # it may make more than one

    def read(self, body: str) -> ParsedCall | None:
        """The call in the text between the markers. None unless it is a well-formed call to one of these tools."""
        try:
            name, arguments = self._from_json(body) if self.form == "json" else self._from_xml(body)
        except ValueError:
            return None
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def within_value(self, body: str) -> bool:
        """Whether `body` breaks off in an argument, so that a closing marker after it may be mere text."""
        if self.form == "xml":
            return body.rfind("<parameter=") > body.rfind("</parameter>")
        return re.sub(r"\\.", "", body).count('"') % 2 == 1

    def _from_json(self, body: str) -> tuple[str, dict[str, Any]]:
        call = read_value(body)
        name = call.get("name") if isinstance(call, dict) else None
        if not isinstance(name, str) or name not in self.parameters:
            raise ValueError("no such tool")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = read_value(arguments)
        if not isinstance(arguments, dict) or (len(call) > 1 and not call.keys() & {"arguments", "parameters"}):
            raise ValueError("no object of arguments")
        work = work_allowance()
        for key, value in arguments.items():
            if value is None:
                continue
            options = self._options(name, key, work)
            if admits(options, value):
                continue
            # Models often give a number as a string, or the reverse.
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            converted = parse_argument(text, options)
            if admits(options, converted):
                arguments[key] = converted
        return name, arguments

    def _from_xml(self, body: str) -> tuple[str, dict[str, Any]]:
        function = _FUNCTION.fullmatch(body)
        if not function or function[1] not in self.parameters:
            raise ValueError("no such tool")
        name, inner = function.groups()
        start = 0
        arguments = {}
        work = work_allowance()
        while start < len(inner):
            parameter = _PARAMETER.match(inner, start)
            if not parameter or ("\n<parameter=" in parameter[2] and "</parameter>" not in parameter[2]):
                raise ValueError("a parameter is not closed")
            arguments[parameter[1]] = parse_argument(parameter[2], self._options(name, parameter[1], work))
            start = parameter.end()
        return name, arguments

    def _options(self, name: str, key: str, work: Allowance) -> list[Schema]:
        """The schemas that an argument may fit. Empty if the tool does not declare it, or if `work` is used up."""
        root = self.parameters[name]
        options = []
        try:
            for whole in alternatives(root, root, work):
                properties = whole.get("properties")
                known = properties if isinstance(properties, dict) else {}
                schema = known.get(key, whole.get("additionalProperties", False))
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


def chosen(tools: list[Any], choice: Any) -> dict[str, Schema]:
    """The tools that `tool_choice` lets the answer call: the schema of each one's parameters, by name."""
    functions = [tool["function"] for tool in tools]
    parameters = {function["name"]: function.get("parameters") or {"properties": {}} for function in functions}
    if name := _name_in(choice):
        if name not in parameters:
            raise RequestError(f'tool_choice: "{name:.60}" is not among the tools.{did_you_mean(name, parameters)}')
        return {name: parameters[name]}
    if choice not in ("auto", "none", "required"):
        raise RequestError(f"tool_choice must be {_CHOICES}, not {choice!r:.60}.")
    if choice == "required" and not tools:
        raise RequestError('tool_choice is "required", but there are no tools.')
    return {} if choice == "none" else parameters


def _name_in(tool: Any) -> str | None:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return None
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
