"""specloom chat"""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from specloom.cli import options
from specloom.cli.answers import Display, samples, write
from specloom.errors import RequestError, did_you_mean

if TYPE_CHECKING:
    from specloom.tools.conversation import Conversation

_COMMANDS = {
    "/reset": "Forget the conversation, but not the system prompt.",
    "/system": "Set the system prompt to the text that follows. Alone, remove it.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Ctrl-C stops an answer, Alt-Enter starts a new line, and // begins a message with a slash."


@options.loads_a_model
@samples
def chat(
    model: options.ModelArgument,
    system: Annotated[str, Option(metavar="TEXT", help="The system prompt.")] = "",
    history: Annotated[Path | None, Option(metavar="FILE", help="Keep what you type here, for later runs.")] = None,
    *,
    sampling: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Talk with a model in the terminal. From a pipe, each line is a message."""
    from specloom.engine.loader import prepare
    from specloom.engine.sampling.sampler import SamplingOptions
    from specloom.tools.conversation import Conversation

    SamplingOptions().updated(sampling)  # a bad option need not wait for the weights
    interactive = sys.stdin.isatty()
    refused = False
    lines = _typed(history and _writable(history)) if interactive else _piped()
    loaded, read_weights = prepare(model, **loading)
    if not (loaded.tokenizer is not None and loaded.tokenizer.chat_template):
        raise RequestError(f"{model} has no chat template. To continue text with it, use specloom generate.")
    conversation = Conversation(loaded, sampling, system)
    conversation.ask("?")  # nor need a template that refuses the options
    read_weights()
    if interactive:
        _note(f"{loaded.model_type}, {loaded.backend} backend. /help lists the commands, and Ctrl-D leaves.")
    for line in lines:
        try:
            if command := re.fullmatch(r"(/\w+)(?:\s+(.*))?", line.strip(), re.DOTALL):
                if command[1] == "/exit":
                    break
                _obey(conversation, command[1], command[2] or "")
            elif line.strip():
                _answer(conversation, line[1:] if line.startswith("//") else line)
        except RequestError as error:
            write(f"error: {error}\n", sys.stderr)
            refused = True
        except KeyboardInterrupt:
            _note("\nStopped.")
    if refused and not interactive:
        raise Exit(2)


def _obey(conversation: "Conversation", command: str, text: str) -> None:
    if command == "/reset":
        conversation.messages.clear()
        _note("The conversation is forgotten.")
    elif command == "/system":
        conversation.system = text
        _note(f"The system prompt is {'set' if text else 'removed'}.")
    elif command == "/help":
        _note("\n".join([*(f"{name:<9}{meaning}" for name, meaning in _COMMANDS.items()), _KEYS]))
    else:
        raise RequestError(f"there is no command {command:.40}.{did_you_mean(command, _COMMANDS) or ' Try /help.'}")


def _answer(conversation: "Conversation", text: str) -> None:
    display = Display()
    pieces, forgotten = conversation.ask(text)
    if forgotten:
        _note(f"The context is full, so the oldest turns are forgotten: {forgotten} of them.")
    try:
        with suppress(KeyboardInterrupt), closing(pieces):
            for piece in pieces:
                display.add(piece)
    finally:
        display.end()
    conversation.record(text, display.pieces)
    last = display.pieces[-1] if display.pieces else None
    figures = [display.figures()]
    if last and last.cached_tokens:
        figures.append(f"{last.cached_tokens:,} of the prompt's reused")
    if not (last and last.finish_reason):
        figures.append("stopped")
    elif last.finish_reason == "length":
        figures.append("cut off at the limit of tokens or the end of the context")
    _note("; ".join(figures))


def _note(text: str) -> None:
    write(text + "\n", sys.stderr, dim=True)


def _writable(path: Path) -> Path:
    try:
        path.touch(mode=0o600)
        path.open("a").close()
    except OSError as error:
        raise RequestError(f"--history: {path} cannot be written: {error.strerror}.") from None
    return path


def _typed(history: Path | None) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", history=FileHistory(history) if history else None, key_bindings=keys)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # it only clears the line
                yield session.prompt()


def _piped() -> Iterator[str]:
    try:
        yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)
    except UnicodeDecodeError:
        raise RequestError(f"standard input is not {sys.stdin.encoding} text.") from None
