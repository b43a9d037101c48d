"""The checkpoint's chat template, as one request uses it."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

from specloom.engine.chat import rendering
from specloom.engine.chat.attachments import Attachments
from specloom.engine.chat.messages import Message
from specloom.engine.chat.metering import Meter, TemplateTooCostly
from specloom.engine.chat.spellings import Spellings, new_mark
from specloom.engine.chat.values import plain, without_objects
from specloom.engine.schedule.sequence import common_length
from specloom.engine.text.prompts import refuse_far_too_long, require_unicode
from specloom.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")
_TRUSTED = ("system", "developer", "assistant")  # their text may hold markers such as <think>
_QUOTED_WORD = re.compile(r"""(?<=['"])[^'"\n]+(?=['"])""")
_SAFE_PARAMETERS = {"add_generation_prompt", "continue_final_message", "documents", "tools"}
_SHORTEST = 8  # the fewest tokens of a prefix that are worth a snapshot
_LATER = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]


Adapter = Callable[[Sequence[Message], Mapping[str, Any]], tuple[Sequence[Message], Mapping[str, Any]]]


def template_source(tokenizer: Any, tools: Any) -> str:
    if not tokenizer.chat_template:
        raise RequestError("this model's tokenizer has no chat template, so a prompt must be text or token ids.")
    try:
        source = tokenizer.get_chat_template(None, tools)
    except ValueError as cause:
        raise RequestError(
            f"this model has chat templates named {', '.join(sorted(tokenizer.chat_template)):.200}, "
            "but no default one. Save one of them as chat_template.jinja."
        ) from cause
    # A tool that read a file with a byte-order mark has saved the mark as text, in a config or a GGUF file.
    return source.removeprefix("\N{BYTE ORDER MARK}")


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        spellings: Spellings,
        variables: Mapping[str, Any],
        tools: list[Any],
        adapt: Adapter | None = None,
        attachments: Attachments | None = None,
    ) -> None:
        """`adapt` fits messages and variables to the template. It runs after marking, so what it writes is not text."""
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() | {"chat_template", "tokenize"}
        for name in variables:
            if name in reserved - _SAFE_PARAMETERS or (name == "tools" and tools):
                raise RequestError(f'chat_template_kwargs holds variables of the template, and "{name}" is not one.')
        self._tokenizer = tokenizer
        self._spellings = spellings
        self.continues = bool(variables.get("continue_final_message"))
        given = without_objects(plain(variables, "chat_template_kwargs"))
        self._variables = {"add_generation_prompt": not self.continues, **given}
        if tools:
            self._variables["tools"] = tools
        self._adapt = adapt
        self._attachments = attachments
        self.source = template_source(tokenizer, self._variables.get("tools"))
        self._roles = {*_ROLES, *_QUOTED_WORD.findall(self.source)}
        self._meter = Meter()

    def knows(self, role: str) -> bool:
        return role in self._roles

    def encode(self, messages: Sequence[Message], longest: int) -> tuple[str, list[int]]:
        """The prompt's text, and its ids. One of far more than `longest` tokens is refused before it is tokenised."""
        text = self.render(messages)
        refuse_far_too_long(text, self._tokenizer, longest)
        parts = self._cut_at_marks(messages, text)
        rejoined = "".join(parts)
        if rejoined != text:
            refuse_far_too_long(rejoined, self._tokenizer, longest)
        marks = list(accumulate(map(len, parts[:-1])))
        if self._attachments is None:
            return rejoined, self._spellings.encode(require_unicode(rejoined), marks)
        rejoined, marks = self._attachments.expanded(rejoined, marks)
        return rejoined, self._opening(rejoined) + self._spellings.encode(require_unicode(rejoined), marks)

    def _opening(self, text: str) -> list[int]:
        """A processor, unlike a tokenizer, adds the start token to a chat whose template has not written one."""
        tokenizer = self._tokenizer
        if not tokenizer.bos_token or text.startswith(tokenizer.bos_token):
            return []
        return [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]

    def _cut_at_marks(self, messages: Sequence[Message], text: str) -> list[str]:
        """The prompt, cut after each of the caller's characters that could be part of a special token's spelling."""
        mark = new_mark()
        parts: list[str] = []
        for marker in self._spellings.markers(mark, self.source):
            marked = [plain(each, "messages", partial(marker, each["role"] in _TRUSTED)) for each in messages]
            variables = {name: plain(value, name, partial(marker, True)) for name, value in self._variables.items()}
            for message in marked:
                if not self.knows(message["role"]):  # some templates spell a token from the role
                    message["role"] += mark
            if marked == list(messages) and variables == self._variables:
                return [text]
            try:
                parts = self.render(marked, variables).split(mark)
            except TemplateTooCostly:
                raise
            except RequestError:
                parts = []
            if "".join(parts) == text:
                break
        if not parts:
            raise RequestError("the chat template cannot keep the special tokens that these messages spell as text.")
        return parts

    def boundaries(self, messages: Sequence[Message], ids: list[int], longest: int) -> set[int]:
        """The lengths of the prefixes of `ids`, the encoded `messages`, that later prompts are likely to repeat."""
        # The template itself shows what survives in another conversation, and in this one's next turn.
        system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        lengths = {len(ids)}
        for others in ([*system, {"role": "user", "content": "\N{PILCROW SIGN}"}], [*messages, *_LATER]):
            with suppress(RequestError):  # some templates insist on an order of roles, or have no time left
                lengths.add(common_length(ids, self.encode(others, longest)[1]))
        return {length for length in lengths if length >= _SHORTEST or length == len(ids)}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        variables = variables or self._variables
        if self._adapt:
            messages, variables = self._adapt(messages, variables)
        if self._attachments:
            messages = self._attachments.in_parts(messages)
        return rendering.render(self._tokenizer, self.source, messages, variables, self._meter)
