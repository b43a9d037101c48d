"""The tools of a request, and reading a call to one."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from specloom.engine.chat.schemas import Schema, admits, branches, typed, work_allowance
from specloom.engine.chat.values import Allowance, as_json, read_value
from specloom.errors import RequestError, did_you_mean

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20

Call = dict[str, Any]

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tools:
    """Those that the answer may call."""

    parameters: dict[str, Schema]  # by name
    form: str
    forced: bool
    several: bool

    def read(self, body: str) -> Call | None:
        """From the text between the markers. None unless it is a well-formed call to one of these."""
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
        if not (isinstance(call, dict) and isinstance(name := call.get("name"), str) and name in self.parameters):
            raise ValueError("no such tool")
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = read_value(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict) or (len(call) > 1 and not call.keys() & {"arguments", "parameters"}):
            raise ValueError("no object of arguments")
        work = work_allowance()
        for key, value in arguments.items():
            if value is not None and not admits(options := self._options(name, key, work), value):
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                arguments[key] = retyped if admits(options, retyped := typed(text, options)) else value
        return name, arguments

    def _from_xml(self, body: str) -> tuple[str, dict[str, Any]]:
        function = _FUNCTION.fullmatch(body)
        if not function or (name := function[1]) not in self.parameters:
            raise ValueError("no such tool")
        inner = function[2]
        start = 0
        arguments = {}
        work = work_allowance()
        while start < len(inner):
            parameter = _PARAMETER.match(inner, start)
            if not parameter or ("\n<parameter=" in parameter[2] and "</parameter>" not in parameter[2]):
                raise ValueError("a parameter is not closed")
            arguments[parameter[1]] = typed(parameter[2], self._options(name, parameter[1], work))
            start = parameter.end()
        return name, arguments

    def _options(self, name: str, key: str, work: Allowance) -> list[Schema]:
        """None at all for an argument that the schema does not speak of, or once the call has cost too much."""
        root = self.parameters[name]
        options = []
        try:
            for whole in branches(root, root, work):
                known = properties if isinstance(properties := whole.get("properties"), dict) else {}
                if (schema := known.get(key, whole.get("additionalProperties", False))) is not False:
                    options += branches(schema, root, work)
        except RequestError:
            return []
        return options


def checked_tools(tools: list[Any]) -> list[Any]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools: there are {len(tools):,}, past the limit of {MAX_TOOLS}.")
    tools = as_json(tools, "tools", MAX_TOOLS_BYTES)
    names = set()
    for index, tool in enumerate(tools):
        if not (name := _name_in(tool)):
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
    """The parameters of each tool that `choice` leaves."""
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
    function = tool.get("function") if isinstance(tool, dict) and tool.get("type", "function") == "function" else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
