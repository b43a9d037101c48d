"""The one request that every API is translated to."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specloom.serve.api.errors import Json
from specloom.serve.api.tools import Toolbox

# Claude Code begins its system text with such a line, for Anthropic's own servers. It differs between requests.
_HEADER = re.compile(r"^x-anthropic-[\w-]+:.*\n?", re.MULTILINE)
_PACKED = "specloom:"


@dataclass(frozen=True)
class Query:
    prompts: list[Any]  # each is text, token ids, or messages in the form of chat completions
    options: Json  # of `generate`. None leaves the default
    n: int = 1  # choices for each prompt
    stream: bool = False
    echo: bool = False  # whether each choice repeats its prompt
    tools: Toolbox = field(default_factory=Toolbox)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def seeds(self) -> list[int | None]:
        """The first choice is what `generate` gives. No later one shares its seed with any other request's."""
        seed = self.options.get("seed")
        return [None if seed is None else seed + (index << 65) for index in range(self.n)]


def system_text(text: str) -> str:
    """Without the headers of one request, which would keep the prefix cache from matching any other."""
    return _HEADER.sub("", text)


def system_message(texts: list[str], role: str = "system") -> list[Json]:
    """One message, or none if the texts say nothing."""
    content = "\n".join(filter(None, map(system_text, texts)))
    return [{"role": role, "content": content}] if content else []


def packed(thinking: str) -> str:
    """For a field that a client returns unread, so that thinking reaches the next turn with nothing stored here."""
    return _PACKED + base64.b64encode(thinking.encode()).decode()


def unpacked(text: str) -> str:
    """Empty if another server wrote it."""
    if not text.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(text.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        return ""


def content_of(parts: Sequence[str | Json]) -> str | list[Json]:
    """A message's content, from its texts and its images."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
