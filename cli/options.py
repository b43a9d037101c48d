"""Arguments and options that several commands share."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

from specloom.errors import RequestError

_PYTHON = {"None": "null"}  # True and False are understood already


def loading(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Loading")


ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A folder, or a hub id.")]
Dtype = Annotated[str, loading(help="float32, bfloat16 or float16; auto follows the checkpoint.")]
Device = Annotated[str, loading(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Backend = Annotated[str, loading(help="reference or cpu; auto takes the fastest.")]
Spec = Annotated[str | None, loading(help="A spec file or model type, in place of the one that the config finds.")]
Revision = Annotated[str | None, loading(help="A branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[bool, loading("--trust-remote-code", help="Let the checkpoint's own Python code run.")]
Overrides = Annotated[
    list[str] | None, loading("--set", metavar="KEY=VALUE", help="Change a config value. It may be repeated.")
]
MaxContext = Annotated[int | None, loading(help="The longest sequence, in tokens.")]
MaxBatchTokens = Annotated[int | None, loading(help="The most tokens in one step.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def assignments(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Each value is JSON, or else a plain word."""
    from specloom.registry.document import scalar

    values = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise RequestError(f'"{pair}" is not of the form KEY=VALUE.')
        values[key] = parse_json(text, key) if text.startswith(("{", "[", '"')) else scalar(_PYTHON.get(text, text))
    return values


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the value of {name} is not JSON: {error}.") from None


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_rows(rows: Iterable[tuple[str, object]]) -> None:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        print(f"{label:<{width}}  {value}")
