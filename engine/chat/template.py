"""The checkpoint's chat template, as one request uses it."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any

from specloom.engine.chat.messages import Message
from specloom.engine.chat.spellings import Spellings, new_mark
from specloom.engine.chat.values import plain
from specloom.engine.prompts import refuse_vast, require_unicode
from specloom.engine.sequence import common_length
from specloom.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")
_SAFE_PARAMETERS = {"add_generation_prompt", "continue_final_message", "documents", "tools"}
_SHORTEST = 8  # tokens that are worth a snapshot
_LATER = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]


class Template:
    def __init__(self, tokenizer: Any, spellings: Spellings, variables: Mapping[str, Any], tools: list[Any]) -> None:
        if not tokenizer.chat_template:
            raise RequestError("this model's tokenizer has no chat template, so a prompt must be text or token ids.")
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() | {"chat_template", "tokenize"}
        for name in variables:
            if name in reserved - _SAFE_PARAMETERS or (name == "tools" and tools):
                raise RequestError(f'chat_template_kwargs holds variables of the template, and "{name}" is not one.')
        self._tokenizer, self._spellings = tokenizer, spellings
        self.continues = bool(variables.get("continue_final_message"))
        self._variables = {"add_generation_prompt": not self.continues, **plain(variables, "chat_template_kwargs")}
        if tools:
            self._variables["tools"] = tools
        try:
            self.source: str = tokenizer.get_chat_template(None, self._variables.get("tools"))
        except ValueError as cause:
            raise RequestError(f"this model's tokenizer has no default chat template: {cause}") from cause

    def knows(self, role: str) -> bool:
        return role in _ROLES or f"'{role}'" in self.source or f'"{role}"' in self.source

    def encode(self, messages: Sequence[Message], longest: int | None = None) -> tuple[str, list[int]]:
        """The prompt's text, and its ids."""
        given, mark = [list(messages), self._variables], new_mark()
        text = self.render(*given)
        if longest is not None:
            refuse_vast(text, self._tokenizer, longest)
        parts = [text]
        for marker in self._spellings.markers(mark, self.source):
            marked = [[plain(message, "messages", marker) for message in messages], plain(given[1], "tools", marker)]
            for message in marked[0]:  # some templates spell a token from the role
                message["role"] += "" if self.knows(message["role"]) else mark
            if marked == given:
                parts = [text]
                break
            try:
                parts = self.render(*marked).split(mark)
            except RequestError:
                parts = []
            if "".join(parts) == text:
                break
        if not parts:
            raise RequestError("the chat template cannot keep the special tokens that these messages spell as text.")
        text = require_unicode("".join(parts))
        return text, self._spellings.encode(text, list(accumulate(map(len, parts[:-1]))))

    def boundaries(self, messages: Sequence[Message], ids: list[int]) -> set[int]:
        """The lengths of the prefixes of `ids`, the encoded `messages`, that later prompts are likely to repeat."""
        # The template itself shows what survives in another conversation, and in this one's next turn.
        system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        lengths = {len(ids)}
        for others in ([*system, {"role": "user", "content": "\N{PILCROW SIGN}"}], [*messages, *_LATER]):
            with suppress(RequestError):  # some templates insist on an order of roles
                lengths.add(common_length(ids, self.encode(others)[1]))
        return {length for length in lengths if length >= _SHORTEST or length == len(ids)}

    def render(self, messages: Any, variables: Any = None) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **(variables or self._variables))
        except Exception as cause:  # the template is the checkpoint's, and may raise anything
            raise RequestError(f"the chat template refused these messages: {cause}") from cause
