"""specloom chat"""

import re
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from specloom.cli import options
from specloom.cli.answers import Display, note, samples, write
from specloom.cli.chat_input import history_file, piped_messages, typed_messages
from specloom.errors import RequestError, did_you_mean

if TYPE_CHECKING:
    from specloom.tools.conversation import Conversation

# Each command's argument, and what it does.
_COMMANDS = {
    "/clear": ("", "Forget the conversation, but not the system prompt."),
    "/reset": ("", "Do the same as /clear."),
    "/system": ("[TEXT]", "Set the system prompt. With no text, remove it."),
    "/image": ("FILE", "Send this image with your next message."),
    "/save": ("[FILE]", "Write the conversation to a new file, as JSON messages."),
    "/help": ("", "Show this list."),
    "/exit": ("", "Leave, as Ctrl-D does."),
}
_KEYS = {
    "Alt-Enter": "Add a line to the message. A pasted block is one message.",
    "Up, Ctrl-R": "Recall or search earlier messages.",
    "Ctrl-C": "Stop the answer, or drop what you have typed.",
    "//TEXT": "Send a message that starts with a slash.",
}
_COMMAND = re.compile(r"(/\w+)(?:\s+(.*))?", re.DOTALL)


@options.loads_a_model
@samples
def chat(
    model: options.ModelArgument,
    system: Annotated[str, Option(metavar="TEXT", help="Set the system prompt.")] = "",
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="Send this image with the first message. It may be repeated.")
    ] = None,
    history: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep what you type in this file, not in ~/.local/state/specloom."),
    ] = None,
    no_history: Annotated[bool, Option("--no-history", help="Do not keep what you type for later runs.")] = False,
    *,
    sampling: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Talk with a model in the terminal.

    Type /help for the commands and keys. From a pipe, each line is a message.
    """
    if history and no_history:
        raise RequestError("--history and --no-history contradict each other. Pass one.")
    interactive = sys.stdin.isatty()
    kept_in = history_file(history) if interactive and not no_history else None
    messages = typed_messages(kept_in) if interactive else piped_messages()
    conversation = _start(model, system, image or [], sampling, loading, greet=interactive)
    refused = False
    for message in messages:
        command = _COMMAND.fullmatch(message.strip())
        if command and command[1] == "/exit":
            break
        try:
            if command:
                _obey(conversation, command[1], command[2] or "")
            elif message.startswith("//"):
                _answer(conversation, message[1:])
            elif message.strip():
                _answer(conversation, message)
        except RequestError as error:
            write(f"error: {error}\n", sys.stderr)
            refused = True
        except KeyboardInterrupt:
            note("\nStopped.")
    if refused and not interactive:
        raise Exit(2)


def _start(
    model: str, system: str, images: list[str], sampling: dict[str, Any], loading: dict[str, Any], greet: bool
) -> "Conversation":
    """Loads the model. Whatever can be refused is refused before a weight is read."""
    from specloom.engine.load.opening import open_source
    from specloom.engine.loader import prepare
    from specloom.engine.model import inputs_of
    from specloom.engine.sampling.sampler import SamplingOptions
    from specloom.tools.conversation import Conversation

    SamplingOptions().updated(sampling)  # refuses a bad option
    source = open_source(model, None, loading["revision"], loading["trust_remote_code"], loading["adapter"])
    if source.checkpoint and source.checkpoint.on_hub and not source.has_weights():  # `prepare` would download them
        _require_template(model, source.tokenizer(loading["trust_remote_code"]))
    loaded, read_weights = prepare(model, **loading)
    inputs_of(loaded).require_head()
    _require_template(model, loaded.tokenizer)
    conversation = Conversation(loaded, sampling, system)
    conversation.ask("?")  # the template may refuse the options
    for path in images:
        conversation.attach(path)
    read_weights()
    if greet:
        note(f"{loaded.model_type}, {loaded.backend} backend. /help lists the commands, and Ctrl-D leaves.")
    return conversation


def _require_template(model: str, tokenizer: Any) -> None:
    if tokenizer is None or not tokenizer.chat_template:
        raise RequestError(f"{model} has no chat template. To continue text with it, use specloom generate.")


def _obey(conversation: "Conversation", command: str, text: str) -> None:
    if command in ("/clear", "/reset"):
        conversation.clear()
        note("The conversation is forgotten.")
    elif command == "/system":
        conversation.system = text
        note("The system prompt is set." if text else "The system prompt is removed.")
    elif command == "/image":
        conversation.attach(text)
        note("The image goes with your next message.")
    elif command == "/save":
        path = text or time.strftime("chat-%Y%m%d-%H%M%S.json")
        conversation.save(path)
        note(f"The conversation is saved in {path}.")
    elif command == "/help":
        usages = {f"{name} {argument}": meaning for name, (argument, meaning) in _COMMANDS.items()}
        for usage, meaning in (usages | _KEYS).items():
            note(f"{usage:<16}{meaning}")
    else:
        hint = did_you_mean(command, _COMMANDS) or " Try /help."
        raise RequestError(f"there is no command {command:.40}.{hint} To send it as a message, start with //.")


def _answer(conversation: "Conversation", text: str) -> None:
    display = Display()
    pieces, forgotten = conversation.ask(text)
    if forgotten:
        note(f"The context is full, so the oldest turns are forgotten: {forgotten} of them.")
    try:
        with suppress(KeyboardInterrupt), closing(pieces):
            for piece in pieces:
                display.add(piece)
    finally:
        display.end()
    conversation.record(text, display.pieces)
    last = display.pieces[-1] if display.pieces else None
    figures = [display.speed()]
    if last and last.cached_tokens:
        figures.append(f"{last.cached_tokens:,} of the prompt's reused")
    if not (last and last.finish_reason):
        figures.append("stopped")
    elif last.finish_reason == "length":
        figures.append("cut off at the limit of tokens or the end of the context")
    note("; ".join(figures))
