"""Answers as a published template writes them, and reading them back. What is expected comes from no chat format.

Jinja itself renders them, and not our sandbox.
"""

import json
import os
import random
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from specloom import SpecloomError
from specloom.engine.chat.request import Requests
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.text.detokenizer import FLAG
from specloom.registry.language.schema import ChatRules
from support import chatting, tiny

KINDS = {"path": "string", "code": "string", "count": "integer", "ratio": "number", "force": "boolean"}
EDIT = {"type": "object", "properties": {"old": {"type": "string"}, "line": {"type": "integer"}}}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in KINDS.items()} | {
    "options": {"type": "object", "additionalProperties": True, "description": "options"},
    "edits": {"type": "array", "items": EDIT, "description": "edits"},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "tags"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for parameters in [{"type": "object", "properties": PROPERTIES, "required": []}]
    for name in ("edit", "edit-file", "mcp__git__log.v2")
]
FRAGMENTS = [
    *("    return x", "\tif a < b && c > d:", "\n", "\n\n", " ", '"', "'", "\\", "\\n", "print('a')", '{"k": [1]}'),
    *("é", "日本語", "🙂", "4", "true", "null", "None", "<b>bold</b>", "a, b=c", "[x]", "}", "&amp;", "%s", "`"),
]
QUESTION = [{"role": "user", "content": "What now?"}]

# What tokenizers hold as control tokens, and which of those a generation config ends on.
_CONTROL = re.compile(r"<[|｜][^\s<>]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>|｜DSML｜|\]<\]\w+\[>\[")  # noqa: RUF001
_ENDS = [
    *("<end>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<turn|>", "<|user|>", "</assistant>", "[e~[", "<seed:eos>"),
    *("<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<|end_of_text|>", "<|role_end|>", "<|end_of_msg|>"),  # noqa: RUF001
    *("<|content_model_end_sampling|>", "<end_of_sentence>", "<|ifm|im_end|>", "<sep>", "<｜hy_eos:opensource｜>"),  # noqa: RUF001
    *("<|message_sep|>", "<SPECIAL_12>", "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>", "\n<|end|>\n"),
]
_OPENED = {"<think>": "\n</think>\n\n", "reasoning steps:": "\n[BEGIN FINAL RESPONSE]\n"}  # and what closes each
_THINKING = {"enable_thinking": True, "thinking": True}


def _to_json(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _refuse(message):
    raise jinja2.TemplateError(message)


# It lets a template change a list, as llama.cpp does.
_JINJA = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_JINJA.filters["tojson"] = _to_json
_JINJA.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, "functions": "", "datetime": ""}


def arguments_from(chance, without=()):
    def text():
        return "".join(chance.choices(FRAGMENTS, k=chance.randrange(7)))

    values = {
        "path": chance.choice(["4", "true", "", text()]),
        "code": f"\n    {text()}\n",
        "count": chance.randrange(-9, 10**12),
        "ratio": chance.choice([0.5, -1.25e-7, 3]),
        "force": chance.random() < 0.5,
        "options": {"deep": {"list": [1, text(), None, [False]], "empty": {}}, "a-b": text()},
        "edits": [{"old": chance.choice(["7", text()]), "line": line} for line in range(chance.randrange(3))],
        "tags": [text() for _ in range(chance.randrange(3))],
    }
    keys = chance.sample(sorted(values), chance.choice([0, 3, 8, 8]))
    return {key: values[key] for key in keys if key not in without}


class Template:
    def __init__(self, source):
        self.source = source
        self._jinja = _JINJA.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1with", source))
        probe = [("edit", {"path": "zebra"})]
        shapes = [(as_text, none) for none in (False, True) for as_text in (False, True)]
        self.shape = next((shape for shape in shapes if "zebra" in self._turn("", "", probe, shape)), None)

    @property
    def writes_calls(self):
        return self.shape is not None

    @cached_property
    def requests(self):
        """With a tokenizer of bytes, which has a control token for whatever looks like one in a conversation."""
        sample = self.source + self._turn("a", "", [("edit", {"path": "b"})], self.shape or (False, False))
        tokenizer = chatting.tokenizer(sorted(set(_CONTROL.findall(sample))), True, self.source)
        tokenizer.bos_token = "<s>"
        return Requests(tokenizer, [tiny.END], ChatRules())

    @property
    def tokenizer(self):
        return self.requests.tokenizer

    def request(self, messages=QUESTION, **options):
        options = SamplingOptions().updated({"tools": TOOLS, "chat_template_kwargs": _THINKING, **options})
        return self.requests.make(messages, options, len, 2**20, False)

    def prompt(self, messages, **options):
        return self.tokenizer.decode(self.request(messages, **options).ids)

    def answer(self, thought, text, calls):
        """What the model would write, with the thought, text and calls that the template has kept of these."""
        fewer = [(thought, "", calls[:count]) for count in (3, 2, 1)]
        for attempt in [(thought, text, calls), *fewer, ("", "", calls[:1])]:
            answer = self._answer(*attempt)
            if answer and self._names(answer) >= len(attempt[2]) * self._named:
                thought, text, calls = attempt
                break
        return answer, (thought if thought in answer else "", text if text in answer or not calls else "", calls)

    def _answer(self, thought, text, calls):
        prompt = self._render(QUESTION, add_generation_prompt=True)
        if not (whole := self._turn(thought, text, calls, self.shape)):
            return ""
        if not whole.startswith(prompt):  # the template writes a past turn otherwise than it begins a new one
            whole = self._turn("", text, calls, self.shape)
        answer = whole.removeprefix(prompt)
        if answer == whole:
            prompt, whole = (each.rpartition("What now?")[2] for each in (prompt, whole))
            shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
            answer = whole.removeprefix(shared)
        for opening, closing in _OPENED.items():
            if prompt.rstrip().endswith(opening) and closing.strip() not in answer:
                answer = thought + closing + answer
        return re.split("|".join(map(re.escape, _ENDS)), answer)[0]

    def read(self, request, answer, chance):
        """Through the request's parser, in random chunks."""
        text = ""
        for token in self.tokenizer.encode(answer, add_special_tokens=False):
            if token in request.ends:
                break
            if token < 256:
                text += chr(token)
            elif token in request.controls:
                text += "\xff" + request.controls[token].encode().decode("latin-1")
            elif request.hidden is not None and token not in request.hidden:
                text += self.tokenizer.decode([token]).encode().decode("latin-1")
        text = text.encode("latin-1").decode(errors="surrogateescape").replace("\udcff", FLAG)
        cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=len(text) // 3)), len(text)]
        parser = request.answer()
        return [*(parser.add(text[a:b], False) for a, b in zip(cuts, cuts[1:], strict=False)), parser.add("", True)]  # noqa: RUF007

    def fault(self, examples, without=()):
        """The first difference between what is written and what is read back."""
        try:
            request = self.request()
        except SpecloomError as error:
            return str(error)
        for seed in range(examples):
            chance = random.Random(seed)
            names = [tool["function"]["name"] for tool in chance.choices(TOOLS, k=[2, 1, 0, 3][seed % 4])]
            thought = f"Think {chance.choice(FRAGMENTS)} of\n\n  line {seed}."
            text = f"Say {chance.choice(FRAGMENTS)} it." if not names or chance.random() < 0.6 else ""
            answer, expected = self.answer(thought, text, [(name, arguments_from(chance, without)) for name in names])
            parts = self.read(request, answer, chance)
            calls = [call for part in parts for call in part.calls]
            thought = "".join(part.reasoning for part in parts)
            got = thought.strip(), "".join(part.text for part in parts).strip(), chatting.functions(calls)
            if json.dumps(got, sort_keys=True) != json.dumps(expected, sort_keys=True):
                return f"{answer!r}\nis read as {got!r},\nnot as     {expected!r}"
            deltas = [delta for part in parts for delta in part.deltas]
            for call in calls:
                streamed = "".join(delta.arguments for delta in deltas if delta.id == call["id"])
                if streamed != json.dumps(call["function"]["arguments"], ensure_ascii=False):
                    return f"{answer!r} is streamed as {streamed!r}"
        return None

    @cached_property
    def _named(self):
        """How often the template writes the name of one call."""
        return max(1, self._names(self._answer("", "", [("edit", {})])))

    @staticmethod
    def _names(answer):
        return len(re.findall("edit(?!s)|mcp__", answer))

    def _turn(self, thought, text, calls, shape):
        as_text, none = shape
        turn = {"role": "assistant", "content": None if none and calls else text}
        if thought or "missing a thinking field" in self.source:
            turn |= {"reasoning_content": thought, "thinking": thought}
        for index, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
            turn.setdefault("tool_calls", []).append(
                {"id": f"call0000{index}", "type": "function", "function": function}
            )
        return self._render([*QUESTION, turn], add_generation_prompt=False)

    def _render(self, messages, **variables):
        variables |= {"messages": messages, "tools": TOOLS, "documents": None, "bos_token": "<s>", "eos_token": "<end>"}
        with suppress(Exception):  # a template may raise anything
            return self._jinja.render(variables | _THINKING)
        return ""
