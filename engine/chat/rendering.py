"""Messages to the text of a prompt, as `apply_chat_template` writes it, but with limits on time and memory."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jinja2

from specloom.engine.chat import sandbox
from specloom.engine.chat.messages import Message
from specloom.engine.chat.metering import Meter, TemplateTooCostly
from specloom.engine.chat.spellings import new_mark
from specloom.errors import RequestError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_READS_PARTS = re.compile(r"""['"]text['"]|\.text\b""")


def compiled(source: str) -> jinja2.Template:
    try:
        return sandbox.compiled(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, MemoryError, ValueError) as cause:
        line = f" at line {cause.lineno}" if isinstance(cause, jinja2.TemplateSyntaxError) else ""
        raise RequestError(
            f"the chat template cannot be compiled{line}: {cause!s:.200}. Mend it, or send a prompt of text."
        ) from cause


def render(tokenizer: Any, source: str, messages: Sequence[Message], variables: Mapping[str, Any], meter: Meter) -> str:
    try:
        if _has_own_rendering(tokenizer):
            return tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        return _render(source, messages, {**tokenizer.special_tokens_map, **variables}, meter)
    except RequestError:
        raise
    except Exception as cause:  # the template is the checkpoint's, and may raise anything
        raise RequestError(f"the chat template refused these messages: {cause!s:.1000}") from cause


def _has_own_rendering(tokenizer: Any) -> bool:
    """Whether the tokenizer is a checkpoint's own code that renders chats itself. Whoever loads one trusts it."""
    from transformers import PreTrainedTokenizerBase

    return type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template


def _render(source: str, messages: Sequence[Message], variables: dict[str, Any], meter: Meter) -> str:
    template = compiled(source)
    messages = [_with_reasoning(message) for message in messages]
    mark = None
    if continued := variables.pop("continue_final_message", None):
        if variables["add_generation_prompt"]:
            raise RequestError("continue_final_message and add_generation_prompt exclude each other. Give one.")
        mark = new_mark()
        key = continued if isinstance(continued, str) else "content"
        messages[-1] = _extended(messages[-1], key, f"{mark} ")  # the space shows whether the template trims
    if _needs_parts(source):
        messages = [_in_parts(message) for message in messages]
    text = sandbox.run(template, {"tools": None, "documents": None, **variables, "messages": messages}, meter)
    if mark is None:
        return text
    before, found, after = text.rpartition(mark)
    if not found:
        raise RequestError("the chat template leaves out the end of the last message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()


def _with_reasoning(message: Message) -> Message:
    """The message with its reasoning under the keys in which templates look for it."""
    for key in REASONING_KEYS:
        if message.get(key) is not None:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _extended(message: Message, key: str, ending: str) -> Message:
    text = message.get(key)
    if not isinstance(text, str):
        raise RequestError(f'continue_final_message: the last message has no text as its "{key:.60}".')
    keys = [other for other in REASONING_KEYS if message.get(other) == text] if key in REASONING_KEYS else [key]
    return message | dict.fromkeys(keys, text + ending)


@lru_cache(maxsize=32)
def _needs_parts(source: str) -> bool:
    """Whether the template prints content only if it is a list of parts. A processor's may drop plain text."""
    if not _READS_PARTS.search(source):
        return False
    message = {"role": "user", "content": new_mark()}
    meter = Meter()

    def prints(given: Message) -> bool:
        variables = {"messages": [given], "add_generation_prompt": True, "bos_token": "", "eos_token": ""}
        try:
            return message["content"] in sandbox.run(compiled(source), variables, meter)
        except TemplateTooCostly:
            raise
        except Exception:
            return False

    return not prints(message) and prints(_in_parts(message))


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
