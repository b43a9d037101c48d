"""Where a chat's messages come from: a line editor with a history, or a pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from specloom.cli.answers import note
from specloom.errors import RequestError


def history_file(named: Path | None) -> Path | None:
    """The named file must be writable. A chat can do without the default one."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = named or Path(state, "specloom", "chat_history")
    try:
        if named is None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.open("a").close()
    except OSError as error:
        if named:
            raise RequestError(f"--history: {path} cannot be written: {error.strerror}.") from None
        note(f"The history is not kept, since {path} cannot be written: {error.strerror}.")
        return None
    return path


def typed_messages(history: Path | None) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    @keys.add("escape", "enter")  # what a terminal sends for Alt-Enter
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str]("> ", history=FileHistory(history) if history else None, key_bindings=keys)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # it only clears the line
                yield session.prompt()


def piped_messages() -> Iterator[str]:
    try:
        for line in sys.stdin:
            yield line.removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise RequestError(f"standard input is not {sys.stdin.encoding} text.") from None
