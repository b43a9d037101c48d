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

from specloom.cli.options import parse_json

if TYPE_CHECKING:
    from specloom.engine.jobs import Piece

_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # with those that reorder a line


def _sampling(kind: Any, help: str, *names: str) -> Any:
    return Annotated[kind, Option(*names, help=help, rich_help_panel="Sampling (defaults come from the checkpoint)")]


_FLAGS: dict[str, Any] = {
    "chat_template_kwargs": Annotated[str | None, Option(metavar="JSON", help="Variables of the template.")],
    "max_new_tokens": _sampling(int | None, "Stop after this many tokens."),
    "temperature": _sampling(float | None, "0 is greedy."),
    "top_k": _sampling(int | None, "Keep this many of the likeliest tokens."),
    "top_p": _sampling(float | None, "Keep the likeliest tokens up to this total."),
    "min_p": _sampling(float | None, "Drop tokens below this share of the likeliest."),
    "repetition_penalty": _sampling(float | None, "Above 1, discourages any token seen so far."),
    "presence_penalty": _sampling(float | None, "Taken once from a token of the answer."),
    "frequency_penalty": _sampling(float | None, "Taken for each use in the answer."),
    "seed": _sampling(int | None, "Makes sampling repeatable."),
    "stop": _sampling(list[str] | None, "End before this text. It may be repeated."),
    "ignore_eos": _sampling(bool | None, "Go on past end tokens.", "--ignore-eos"),
}


def samples(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags. Its last parameter but one, `sampling`, receives them as options of `generate`."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in _FLAGS}
        if chosen["chat_template_kwargs"] is not None:
            chosen["chat_template_kwargs"] = parse_json(chosen["chat_template_kwargs"], "--chat-template-kwargs")
        command(**arguments, sampling=chosen)

    *own, _, last = signature(command).parameters.values()
    flags = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in _FLAGS.items()]
    run.__dict__["__signature__"] = Signature([*own, *flags, last])
    return run


def harmless(text: str) -> str:
    """With nothing that a terminal would obey."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def write(text: str, stream: TextIO, dim: bool = False, exact: bool = False) -> None:
    """`exact` text is left as it is, unless it goes to a terminal."""
    terminal = stream.isatty()
    text = text if exact and not terminal else harmless(text)
    styled = dim and terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    stream.write(f"\x1b[2m{text}\x1b[0m" if styled else text)
    stream.flush()


class Display:
    """Shows one answer as it comes, and times it. Standard output gets only the text, and a line for each call."""

    def __init__(self, exact: bool = False, silent: bool = False) -> None:
        self._exact = exact
        self._silent = silent
        self.pieces: list[Piece] = []
        self._times = [time.perf_counter()]
        self._thinking = self._written = False
        self._line_open = True

    def add(self, piece: "Piece") -> None:
        self.pieces.append(piece)
        self._times += [time.perf_counter()] * len(piece.token_ids)
        if self._silent:
            return
        if piece.reasoning:
            write(piece.reasoning, sys.stderr, dim=True)
            self._thinking = True
        if piece.text:
            self._write(piece.text)
        for call in piece.tool_calls:
            self._write("\n" * (self._written and self._line_open) + json.dumps(call, ensure_ascii=False) + "\n")
            self._line_open = False

    def end(self) -> None:
        if not self._silent:
            self._write("\n" * self._line_open)

    def figures(self) -> str:
        times = self._times
        figures = [f"{len(times) - 1} tokens"]
        if len(times) > 2 and times[-1] > times[1]:
            figures += [
                f"first after {times[1] - times[0]:.2f} s",
                f"then {(len(times) - 2) / (times[-1] - times[1]):.1f} a second",
            ]
        return ", ".join(figures)

    def _write(self, text: str) -> None:
        if self._thinking:
            write("\n\n", sys.stderr)
        write(text, sys.stdout, exact=self._exact)
        self._thinking = False
        self._written = True
        self._line_open = True
