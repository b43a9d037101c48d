"""The `specloom` command."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import specloom
from specloom.cli.bench import bench
from specloom.cli.chat import chat
from specloom.cli.check import check
from specloom.cli.convert import convert
from specloom.cli.diff import diff
from specloom.cli.embed import embed
from specloom.cli.evaluate import SETTINGS, evaluate
from specloom.cli.fuzz import fuzz
from specloom.cli.generate import generate
from specloom.cli.help import PlainCommand, PlainGroup
from specloom.cli.listing import list_types
from specloom.cli.new import new
from specloom.cli.schema import schema
from specloom.cli.serve import serve
from specloom.cli.show import show
from specloom.cli.tiny import tiny
from specloom.errors import SpecloomError
from specloom.limits import within_limits

Commands = dict[str, Callable[..., None]]

_RUNNING: Commands = {"generate": generate, "chat": chat, "embed": embed, "serve": serve}
_PREPARING: Commands = {"check": check, "convert": convert, "bench": bench, "eval": evaluate}
_WRITING: Commands = {
    "list": list_types,
    "show": show,
    "diff": diff,
    "new": new,
    "fuzz": fuzz,
    "tiny": tiny,
    "schema": schema,
}
_COMMANDS = {"Run a model": _RUNNING, "Prepare and measure a model": _PREPARING, "Write and prove a spec": _WRITING}

app = typer.Typer(cls=PlainGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        settings = SETTINGS if command is evaluate else None
        app.command(name, cls=PlainCommand, rich_help_panel=panel, context_settings=settings)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"specloom {specloom.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run language models whose architecture is a YAML spec."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal cannot show
    try:
        with within_limits("this command", "a smaller model"):
            app(arguments, prog_name="specloom")
    except SpecloomError as error:
        print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr)
        sys.exit(2)
