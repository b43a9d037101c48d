"""From Anthropic's messages and tools to those of chat completions."""

from specloom.serve.api.errors import ApiError, Json
from specloom.serve.api.nodes import Node
from specloom.serve.api.query import content_of, system_message, unpacked
from specloom.serve.api.tools import Tool, Toolbox, past_call


class Conversation:
    """Some blocks change what the model may call, so the tools are known only once the messages have been read."""

    def __init__(self, request: Node) -> None:
        self.effort: str | None = None  # as the latest system message sets it
        self._declared: dict[str, Node] = {}
        self._offered: dict[str, Node] = {}
        self._declare(list(request.children("tools")))
        self.messages = system_message([self._text(block) for block in request.parts("system")])
        turns = list(request.children("messages"))
        roles = [turn.choice("role", "user", "assistant", "system") for turn in turns]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, turn in enumerate(turns):
            if roles[index] == "system":
                self._system(turn, expired=index < last_user and turn.get("clear_at", str) == "next_user_message")
            elif turn.value.get("content") is None:
                raise ApiError(400, f'{turn.path} needs "content".')
            elif roles[index] == "user":
                self._user(turn)
            else:
                self._assistant(turn)

    def toolbox(self) -> Toolbox:
        tools = Toolbox()
        for name, tool in self._offered.items():
            schema = tool.need("input_schema", dict)
            if examples := tool.get("input_examples", list):
                schema = {**schema, "examples": examples}
            tools.add(Tool("function", name), tool.get("description", str), schema, tool.get("strict", bool))
        return tools

    def _declare(self, tools: list[Node]) -> None:
        """A deferred tool waits for a block that refers to it. If this server was to search for it, it cannot wait."""
        own = [tool for tool in tools if not (tool.kind or "").startswith("tool_search_tool")]
        for tool in own:
            name = _name_of(tool)
            if name in self._declared:
                raise ApiError(400, f'{tool.path}: two tools are named "{name:.60}".')
            self._declared[name] = tool
            if len(own) < len(tools) or not tool.get("defer_loading", bool):
                self._offered[name] = tool

    def _offer(self, name: str) -> None:
        if name in self._declared:
            self._offered.setdefault(name, self._declared[name])

    def _system(self, turn: Node, expired: bool) -> None:
        self.effort = turn.child("output_config").get("effort", str) or self.effort
        texts = []
        for block in turn.parts("content"):
            tool = block.child("tool")
            if block.kind == "tool_removal":
                self._offered.pop(tool.need("name", str), None)
            elif block.kind != "tool_addition":
                texts.append(self._text(block))
            elif tool.choice("type", "tool_reference", "tool_definition") == "tool_reference":
                self._offer(tool.need("name", str))
            else:
                definition = tool.child("definition")
                name = _name_of(definition)
                self._declared[name] = self._offered[name] = definition
        if not expired:
            self.messages += system_message(texts)

    def _user(self, turn: Node) -> None:
        """Results come first, since a template expects them straight after their calls."""
        parts = []
        results = []
        for block in turn.parts("content"):
            if block.kind == "tool_result":
                content = content_of([self._part(inner) for inner in block.parts("content")])
                if block.get("is_error", bool):
                    content = f"Error: {content}" if isinstance(content, str) else content_of(["Error: ", *content])
                results.append({"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content})
            else:
                parts.append(self._part(block))
        self.messages += results
        if parts or not results:
            self.messages.append({"role": "user", "content": content_of(parts)})

    def _part(self, block: Node) -> str | Json:
        if block.kind != "image":
            return self._text(block)
        source = block.child("source")
        if source.kind != "base64":
            raise source.unsupported(
                "type", "Send the image itself, as base64: this server fetches and stores nothing."
            )
        return {"type": "image", "base64": source.need("data", str)}

    def _assistant(self, turn: Node) -> None:
        texts = []
        thoughts = []
        calls = []
        for block in turn.parts("content"):
            if block.kind == "thinking":
                thoughts.append(block.get("thinking", str) or unpacked(block.get("signature", str) or ""))
            elif block.kind == "tool_use":
                tool = Tool("function", block.need("name", str))
                calls.append(past_call(block.need("id", str), tool, block.value.get("input")))
            elif block.kind != "redacted_thinking":  # which only Anthropic can read
                texts.append(self._text(block))
        message: Json = {"role": "assistant", "content": "\n".join(texts), "tool_calls": calls}
        if any(thoughts):
            message["reasoning_content"] = "\n".join(filter(None, thoughts))
        self.messages.append(message)

    def _joined(self, owner: Node) -> str:
        return "\n".join([self._text(block) for block in owner.parts("content")])

    def _text(self, block: Node) -> str:
        if block.kind == "text":
            return block.need("text", str)
        if block.kind == "tool_reference":
            self._offer(name := block.need("tool_name", str))
            return f"The tool {name} is now among your tools."
        if block.kind not in ("document", "search_result"):
            raise block.unreadable()
        if block.child("citations").get("enabled", bool):
            raise block.unsupported("citations")
        if block.kind == "search_result":
            lines = [block.get("title", str), block.get("source", str), self._joined(block)]
        else:
            source = block.child("source")
            is_plain = source.choice("type", "text", "content") == "text"
            body = source.need("data", str) if is_plain else self._joined(source)
            lines = [block.get("title", str), block.get("context", str), body]
        return "\n".join(filter(None, lines))


def _name_of(tool: Node) -> str:
    if tool.kind not in (None, "custom"):
        raise tool.unsupported("type", "This server runs no tools, so give each an input_schema, and run it yourself.")
    return tool.need("name", str)
