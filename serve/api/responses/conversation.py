"""From the items and tools of the Responses API to the messages and tools of chat completions."""

from collections.abc import Iterable

from specloom.messages import shown
from specloom.serve.api.errors import Json
from specloom.serve.api.nodes import Node
from specloom.serve.api.parameters import warn_once
from specloom.serve.api.query import content_of, system_message, unpacked
from specloom.serve.api.tools import Tool, Toolbox, past_call

SEARCH = Tool("search", "tool_search")  # with which the client finds further tools

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
# Tools that only OpenAI runs or defines. The others of that kind are passed over, since Codex offers them unasked.
_REFUSED_TOOLS = ("apply_patch", "code_interpreter", "computer", "computer_use_preview", "file_search", "mcp", "shell")


class Conversation:
    """Some items add to what the model may call, so the tools are known only once the input has been read."""

    def __init__(self, request: Node) -> None:
        self.tools = Toolbox()
        self.messages = system_message([request.get("instructions", str) or ""])
        self.effort: str | None = None  # as the latest item sets it
        self._turn: dict[str, list] = {}  # the assistant's items since the last message, which become one message
        self._add_tools(request.children("tools"))
        if isinstance(text := request.value["input"], str):
            self.messages.append({"role": "user", "content": text})
        else:
            for item in request.children("input"):
                self._read(item)
            self._end_turn()

    def _read(self, item: Node) -> None:
        match item.kind or "message":
            case "message":
                self._message(item)
            case "reasoning":
                self._add_to_turn("reasoning_content", _thought(item))
            case "function_call":
                self._call(item, tool_of(item, "function"), item.need("arguments", str))
            case "custom_tool_call":
                self._call(item, tool_of(item, "custom"), item.need("input", str))
            case "tool_search_call":
                self._call(item, SEARCH, item.value.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._result(item, _content(item, "output"))
            case "tool_search_output":
                names = self._add_tools(item.children("tools"), may_repeat=True)
                self._result(item, f"These are now among your tools: {', '.join(names)}." if names else "None found.")
            case "additional_tools":
                self._add_tools(item.children("tools"), may_repeat=True)
            case "configuration_update":
                for key in ("text", "tools"):
                    if item.value.get(key):
                        raise item.unsupported(key, "Give it in the request itself.")
                self.effort = item.child("reasoning").get("effort", str) or self.effort
            case "web_search_call":  # of a conversation that began at OpenAI. It holds no results
                pass
            case "item_reference":
                raise item.unsupported(
                    "type", 'Nothing is stored here, so send "store": false and the items themselves.'
                )
            case _:
                raise item.unsupported("type")

    def _message(self, item: Node) -> None:
        role = item.choice("role", "user", "assistant", "system", "developer")
        if role == "assistant":
            return self._add_to_turn("content", "\n".join(_texts(item, "content")))
        self._end_turn()
        if role == "user":
            return self.messages.append({"role": role, "content": _content(item, "content")})
        return self.messages.extend(system_message(_texts(item, "content"), role))

    def _call(self, item: Node, tool: Tool, arguments: object) -> None:
        self._add_to_turn("tool_calls", past_call(item.get("call_id", str), tool, arguments))

    def _result(self, item: Node, content: str | list[Json]) -> None:
        self._end_turn()
        self.messages.append({"role": "tool", "tool_call_id": item.get("call_id", str), "content": content})

    def _add_to_turn(self, key: str, value: str | Json) -> None:
        if value:
            self._turn.setdefault(key, []).append(value)

    def _end_turn(self) -> None:
        if self._turn:
            joined = {key: values if key == "tool_calls" else "\n".join(values) for key, values in self._turn.items()}
            self.messages.append({"role": "assistant", "content": "", **joined})
            self._turn = {}

    def _add_tools(self, given: Iterable[Node], may_repeat: bool = False, namespace: Node | None = None) -> list[str]:
        """Returns the names that the model calls them by."""
        names = []
        about_namespace = namespace.get("description", str) if namespace else None  # said once, with its first tool
        for node in given:
            kind = node.need("type", str)
            if kind == "namespace" and namespace is None:
                names += self._add_tools(node.children("tools"), may_repeat, node)
                continue
            if kind in _REFUSED_TOOLS:
                raise node.unsupported("type", "Give the model function or custom tools, and run them yourself.")
            if kind == "tool_search" and node.get("execution", str) == "client":
                tool = SEARCH
            elif kind in ("function", "custom"):
                tool = tool_of(node, kind)._replace(namespace=namespace.need("name", str) if namespace else None)
            else:
                warn_once(f"Tools of type {shown(kind)} are not implemented, and are not shown to the model.")
                continue
            names.append(tool.function)
            if may_repeat and tool in self.tools:
                continue
            description = "\n\n".join(filter(None, [about_namespace, node.get("description", str)])) or None
            about_namespace = None
            if kind == "custom":
                self.tools.add_custom(tool, description, node.child("format"))
            else:
                self.tools.add(tool, description, node.get("parameters", dict), node.get("strict", bool))
        return names


def tool_of(node: Node, kind: str) -> Tool:
    return Tool("custom" if kind == "custom" else "function", node.need("name", str), node.get("namespace", str))


def _texts(item: Node, key: str) -> list[str]:
    return [_text(part) for part in item.parts(key)]


def _content(item: Node, key: str) -> str | list[Json]:
    return content_of([_image(part) if part.kind == "input_image" else _text(part) for part in item.parts(key)])


def _text(part: Node) -> str:
    if part.kind not in _TEXT_KEYS:
        raise part.unreadable()
    return part.need(_TEXT_KEYS[part.kind], str)


def _image(part: Node) -> Json:
    if part.get("file_id", str):
        raise part.unsupported("file_id", "Nothing is stored here, so send the image itself as a data URL.")
    return {"type": "image", "url": part.need("image_url", str)}


def _thought(item: Node) -> str:
    """Clients keep different fields of it."""
    content, summary = ("\n".join(part.need("text", str) for part in item.parts(key)) for key in ("content", "summary"))
    return content or unpacked(item.get("encrypted_content", str) or "") or summary
