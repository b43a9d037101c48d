"""What the commands that generate share: the flags of sampling, and showing an answer."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Option

from specloom.cli.options import flag, parse_json

if TYPE_CHECKING:
    from specloom.engine.jobs import Piece

_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # with those that reorder a line


def _sampling(kind: Any, metavar: str | None, help: str, *names: str) -> Any:
    return Annotated[kind, flag("Sampling (defaults come from the checkpoint)", metavar, help, *names)]


def _stopping(kind: Any, metavar: str | None, help: str, *names: str) -> Any:
    return Annotated[kind, flag("Stopping", metavar, help, *names)]


_FLAGS: dict[str, Any] = {
    "chat_template_kwargs": Annotated[
        str | None, Option(metavar="JSON", help="Pass these variables to the chat template.")
    ],
    "reasoning_effort": Annotated[
        str | None, Option(metavar="LEVEL", help="Think this much: none, minimal, low, medium, high, xhigh or max.")
    ],
    "temperature": _sampling(float | None, "X", "Divide the logits by X. At 0, decoding is greedy."),
    "top_k": _sampling(int | None, "K", "Keep the K likeliest tokens."),
    "top_p": _sampling(float | None, "P", "Keep the likeliest tokens, up to a total probability of P."),
    "min_p": _sampling(float | None, "P", "Drop tokens whose probability is below P times the highest."),
    "repetition_penalty": _sampling(float | None, "X", "Discourage every token seen so far, if X is above 1."),
    "presence_penalty": _sampling(float | None, "X", "Subtract X from a token's logit once the answer has used it."),
    "frequency_penalty": _sampling(float | None, "X", "Subtract X from a token's logit for each use in the answer."),
    "logit_bias": _sampling(str | None, "JSON", 'Add to the logits of tokens, by id: {"504": -100}.'),
    "seed": _sampling(int | None, "N", "Make sampling repeatable."),
    "max_new_tokens": _stopping(int | None, "N", "Stop after N tokens."),
    "min_tokens": _stopping(int | None, "N", "Let nothing end the answer before N tokens."),
    "stop": _stopping(list[str] | None, "TEXT", "Stop before this text. This flag may be repeated."),
    "stop_token_ids": _stopping(list[int] | None, "ID", "Stop at this token. This flag may be repeated."),
    "ignore_eos": _stopping(bool | None, None, "Go on past end-of-sequence tokens.", "--ignore-eos"),
}


def samples(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags. Its last parameter but one, `sampling`, receives them as options of `generate`."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in _FLAGS}
        for name in ("chat_template_kwargs", "logit_bias"):
            if chosen[name] is not None:
                chosen[name] = parse_json(chosen[name], f"--{name.replace('_', '-')}")
        command(**arguments, sampling=chosen)

    *own, _, last = signature(command).parameters.values()
    flags = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in _FLAGS.items()]
    run.__dict__["__signature__"] = Signature([*own, *flags, last])
    return run


def harmless(text: str) -> str:
    """With an escape in place of each character that a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def write(text: str, stream: TextIO, dim: bool = False, exact: bool = False) -> None:
    """`exact` text is left as it is, unless it goes to a terminal."""
    terminal = stream.isatty()
    if terminal or not exact:
        text = harmless(text)
    colourless = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if dim and terminal and not colourless:
        text = f"\x1b[2m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


def note(text: str) -> None:
    """A line that is no part of an answer."""
    write(text + "\n", sys.stderr, dim=True)


class Display:
    """Shows one answer as it comes, and times it. Standard output gets only the text, and a line for each call."""

    def __init__(self, exact: bool = False, silent: bool = False) -> None:
        self._exact = exact
        self._silent = silent
        self.pieces: list[Piece] = []
        self._start = time.perf_counter()
        self._token_times: list[float] = []
        self._thinking = False
        self._written = False
        self._line_open = True

    def add(self, piece: "Piece") -> None:
        self.pieces.append(piece)
        self._token_times += [time.perf_counter()] * len(piece.token_ids)
        if self._silent:
            return
        if piece.reasoning:
            write(piece.reasoning, sys.stderr, dim=True)
            self._thinking = True
        if piece.text:
            self._write(piece.text)
        for call in piece.tool_calls:
            if self._written and self._line_open:
                self._write("\n")
            self._write(json.dumps(call, ensure_ascii=False) + "\n")
            self._line_open = False

    def end(self) -> None:
        if not self._silent:
            self._write("\n" if self._line_open else "")

    def speed(self) -> str:
        times = self._token_times
        count = f"{len(times)} tokens"
        if len(times) < 2 or times[-1] == times[0]:
            return count
        wait = times[0] - self._start
        rate = (len(times) - 1) / (times[-1] - times[0])
        return f"{count}, first after {wait:.2f} s, then {rate:.1f} a second"

    def _write(self, text: str) -> None:
        if self._thinking:
            write("\n\n", sys.stderr)
        write(text, sys.stdout, exact=self._exact)
        self._thinking = False
        self._written = True
        self._line_open = True
