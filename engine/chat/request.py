"""From a prompt and its options to all that the engine needs for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.attachments import Attachments
from specloom.engine.chat.constraint import Constraint, Constraints
from specloom.engine.chat.dialect.dialect import Dialect
from specloom.engine.chat.dialect.history import History
from specloom.engine.chat.grammar import Shape
from specloom.engine.chat.messages import Message, normalized
from specloom.engine.chat.parsing.controls import flagged
from specloom.engine.chat.rendering import REASONING_KEYS
from specloom.engine.chat.spellings import Spellings
from specloom.engine.chat.template import ChatTemplate, template_source
from specloom.engine.chat.tools import Tools, checked_tools, chosen
from specloom.engine.given import Given
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.text import prompts
from specloom.errors import RequestError
from specloom.registry import discovery
from specloom.registry.formats.schema import ChatFormat
from specloom.registry.language.schema import ChatRules

Room = Callable[[list[int]], object]


@dataclass(frozen=True)
class Request:
    """Any number of answers may be drawn for it."""

    ids: list[int]
    boundaries: Collection[int] = ()  # lengths of prefixes that later prompts are likely to repeat
    constraint: Constraint | None = None  # to be copied for each answer
    answer: Callable[[], AnswerParser] | None = None
    hidden: Collection[int] | None = None  # tokens that have no text, unless that is every special one
    controls: Mapping[int, str] = field(default_factory=dict)  # tokens that the parser tells from their spellings
    ends: Collection[int] = ()  # tokens that end the answer, beside the model's own
    given: Callable[[], Given] | None = None  # what each answer's job is given beside the ids


class Requests:
    """Makes them for one model, in any thread."""

    def __init__(self, tokenizer: Any, ends: Collection[int], rules: ChatRules) -> None:
        self.tokenizer = tokenizer
        self._rules = rules
        self._constraints = Constraints(tokenizer, ends)
        self._dialects: dict[object, tuple[Dialect, Spellings]] = {}

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    def make(
        self,
        prompt: Any,
        options: SamplingOptions,
        room: Room,
        longest: int,
        caches: bool,
        attachments: Attachments | None = None,
    ) -> Request:
        """`room` refuses a prompt that does not fit, before more work is spent on it."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        tools = checked_tools(options.tools) if options.tools else []
        callable_tools = chosen(tools, options.tool_choice, options.parallel_tool_calls)
        if self.tokenizer is None and options.stop and "stop" not in options.from_checkpoint:
            raise RequestError("this model has no tokenizer, so it cannot look for stop strings.")
        if self.tokenizer is not None and prompts.is_chat(prompt):
            return self._chat(prompt, options, tools, callable_tools, room, longest, caches, attachments)
        if self.tokenizer is not None and isinstance(prompt, str):
            prompts.refuse_far_too_long(prompt, self.tokenizer, longest)
        room(ids := prompts.encode(prompt, self.tokenizer))
        if tools:
            raise RequestError("tools need a prompt of chat messages, since the chat template presents them.")
        if options.continue_final_message:
            raise RequestError("continue_final_message needs a prompt of chat messages.")
        shape = Shape(options.json_schema, options.regex)
        constraint = self._constraints.make(shape) if shape.is_constrained else None
        return Request(ids, prompts.boundaries(ids) if caches else (), constraint)

    def _chat(
        self,
        prompt: Sequence[Any],
        options: SamplingOptions,
        offered: list[Any],
        tools: Tools | None,
        room: Room,
        longest: int,
        caches: bool,
        attachments: Attachments | None,
    ) -> Request:
        if len(prompt) > longest:
            raise prompts.PromptTooLong(
                f"there are {len(prompt):,} messages, but the context holds {longest:,} tokens. Shorten the prompt.",
                len(prompt),
            )
        source = template_source(self.tokenizer, offered or options.chat_template_kwargs.get("tools"))
        dialect, spellings = self._dialect(source, options.tool_format)
        variables = dialect.effort_variables(options.reasoning_effort) | options.chat_template_kwargs
        if options.continue_final_message:
            variables.setdefault("continue_final_message", True)
        history = History(dialect, bool(offered))
        template = ChatTemplate(self.tokenizer, spellings, variables, offered, history.adapted, attachments)
        messages = normalized(prompt, template.knows("developer"))
        text, ids = template.encode(messages, longest)
        room(ids)
        form, opened = _from_here(dialect.form, text, messages[-1], variables.get("continue_final_message"))
        shape = Shape(options.json_schema, options.regex, form, tools, opened)
        controls = dialect.tokens_in(form, tools is not None)
        hidden = None
        if spellings.ids.keys() & controls.keys():
            hidden = {token for spelling, token in spellings.ids.items() if spelling not in controls}
        constraint = None
        if shape.is_constrained:
            form = _as_constrained(form, dialect.thinks or opened)
            controls = self._constraints.control_tokens(controls)
            constraint = self._constraints.make(replace(shape, form=form), controls)
            if not shape.has_free_text:  # the grammar leaves a marker no place but its own
                controls = {}
        mixed = options.json_schema is None and options.regex is None
        return Request(
            ids,
            template.boundaries(messages, ids, longest) if caches else (),
            constraint,
            partial(AnswerParser, flagged(form, controls), opened, tools, mixed, new_turn=not template.continues),
            hidden,
            {token: spelling for spelling, token in controls.items()},
            dialect.ends,
        )

    def _dialect(self, source: str, tool_format: str | None) -> tuple[Dialect, Spellings]:
        key = source, tool_format, tuple(discovery.registered)
        if key not in self._dialects:
            dialect = Dialect(self.tokenizer, source, self._rules, tool_format)
            self._dialects[key] = dialect, Spellings(self.tokenizer, dialect.marking_tokens)
        return self._dialects[key]


def _from_here(form: ChatFormat, prompt: str, last: Message, continued: object) -> tuple[ChatFormat, bool]:
    """The format, with no thinking if the prompt is past it, and whether the prompt has left the thinking open."""
    if not form.thinking:
        return form, False
    opening, closing = (marker.strip() for marker in form.thinking)
    end = prompt.rstrip()
    begun = str(last["content"]) if continued else ""
    if end.endswith(opening) or begun.rfind(opening) > begun.rfind(closing) or continued in REASONING_KEYS:
        return form, True
    if (end.endswith(closing) or begun.strip()) and not form.interleaved:
        return form.model_copy(update={"thinking": None}), False
    return form, False


def _as_constrained(form: ChatFormat, thinks: bool) -> ChatFormat:
    """The format as a grammar has the model write it."""
    changes: dict[str, Any] = {}
    if not thinks:  # a family's spec also serves its models that never think, and those must not be led into it
        changes["thinking"] = None
    if form.arguments.kind == "keywords":  # its strings are then JSON, with escapes
        changes["arguments"] = form.arguments.model_copy(update={"quote": None})
    return form.model_copy(update=changes)
