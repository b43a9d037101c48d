"""From a prompt and its options to all that the engine needs for it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.constraint import Constraint, Constraints
from specloom.engine.chat.messages import normalized
from specloom.engine.chat.spellings import Spellings
from specloom.engine.chat.template import ChatTemplate
from specloom.engine.chat.tools import OPEN, Tools, checked_tools, chosen
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.text import prompts
from specloom.errors import RequestError
from specloom.registry.language.schema import ChatRules

Room = Callable[[list[int]], object]

_USUAL_THINKING = ("<think>", "</think>")


@dataclass(frozen=True)
class Request:
    """Any number of answers may be drawn for it."""

    ids: list[int]
    boundaries: Collection[int] = ()  # lengths of prefixes that later prompts are likely to repeat
    constraint: Constraint | None = None  # to be copied for each answer
    answer: Callable[[], AnswerParser] | None = None
    hidden: Collection[int] | None = None  # tokens that have no text, unless that is every special one


class Requests:
    """Makes them for one model, in any thread."""

    def __init__(self, tokenizer: Any, ends: Collection[int], rules: ChatRules) -> None:
        self.tokenizer = tokenizer
        self._rules = rules
        self._constraints = Constraints(tokenizer, ends)

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer)

    def make(self, prompt: Any, options: SamplingOptions, room: Room, longest: int, caches: bool) -> Request:
        """`room` refuses a prompt that does not fit, before more work is spent on it."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        tools = checked_tools(options.tools) if options.tools else []
        callable_tools = chosen(tools, options.tool_choice)
        if self.tokenizer is None and options.stop and "stop" not in options.from_checkpoint:
            raise RequestError("this model has no tokenizer, so it cannot look for stop strings.")
        if self.tokenizer is not None and prompts.is_chat(prompt):
            return self._chat(prompt, options, tools, callable_tools, room, longest, caches)
        if self.tokenizer is not None and isinstance(prompt, str):
            prompts.refuse_far_too_long(prompt, self.tokenizer, longest)
        room(ids := prompts.encode(prompt, self.tokenizer))
        if tools:
            raise RequestError("tools need a prompt of chat messages, since the chat template presents them.")
        constraint = None if options.json_schema is None else self._constraints.make(options.json_schema)
        return Request(ids, prompts.boundaries(ids) if caches else (), constraint)

    def _chat(
        self,
        prompt: Sequence[Any],
        options: SamplingOptions,
        offered: list[Any],
        parameters: dict[str, Any],
        room: Room,
        longest: int,
        caches: bool,
    ) -> Request:
        if len(prompt) > longest:
            raise prompts.PromptTooLong(
                f"there are {len(prompt):,} messages, but the context holds {longest:,} tokens. Shorten the prompt.",
                len(prompt),
            )
        variables = dict(options.chat_template_kwargs)
        if options.continue_final_message:
            variables.setdefault("continue_final_message", True)
        template = ChatTemplate(self.tokenizer, self.spellings, variables, offered)
        tools = self._tools(parameters, options, template.source) if parameters else None
        messages = normalized(prompt, template.knows("developer"))
        text, ids = template.encode(messages, longest)
        room(ids)
        thinking, opened = self._thinking(template, text, str(messages[-1]["content"]))
        schema = options.json_schema
        constraint = None
        if schema is not None or (tools and tools.forced):
            # A family's spec also serves its models that never think, and those must not be led into it.
            thinks = any(text in template.source or text in self.spellings.ordinary for text in thinking)
            constraint = self._constraints.make(schema, tools, thinking if thinks or opened else (), opened)
        hidden: Collection[int] | None = None
        answer = partial(AnswerParser, thinking, opened, tools, mixed=schema is None, new_turn=not template.continues)
        if markers := self.spellings.ids.keys() & answer().markers:
            hidden = {token for spelling, token in self.spellings.ids.items() if spelling not in markers}
        return Request(ids, template.boundaries(messages, ids, longest) if caches else (), constraint, answer, hidden)

    def _tools(self, parameters: dict[str, Any], options: SamplingOptions, template: str) -> Tools:
        forced = options.tool_choice != "auto"
        form = options.tool_format or self._rules.tool_format
        if form is None and OPEN in template:
            form = "xml" if "<function=" in template else "json" if '"arguments' in template else None
        if not (forced or options.tool_format):
            if "tools" not in template:
                raise RequestError(
                    "this model's chat template has no place for tools. Force a call with tool_choice, "
                    "or describe them in a message and give a tool_format."
                )
            if form is None:
                raise RequestError(
                    "the form of this model's tool calls is not known. "
                    'Give a tool_format, "json" or "xml", or force a call with tool_choice.'
                )
        several = options.parallel_tool_calls and isinstance(options.tool_choice, str)
        return Tools(parameters, form or "json", forced, several)

    def _thinking(self, template: ChatTemplate, prompt: str, last: str) -> tuple[Sequence[str], bool]:
        """The markers, if the answer may think, and whether the prompt has left the thinking open."""
        markers = self._rules.thinking or (_USUAL_THINKING if _USUAL_THINKING[1] in template.source else ())
        if not markers:
            return (), False
        (opening, closing) = markers
        end = prompt.rstrip()
        if end.endswith(opening) or (template.continues and last.rfind(opening) > last.rfind(closing)):
            return markers, True
        return () if end.endswith(closing) or (template.continues and last.strip()) else markers, False
