"""specloom new"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from specloom.cli import options
from specloom.cli.fuzz import imported
from specloom.errors import RequestError
from specloom.parity.synthesize import SEARCH_SECONDS


def new(
    target: Annotated[
        str,
        Argument(
            metavar="TYPE_OR_MODEL", help="Name a type that transformers has, a folder, a hub id or module:Class."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Write the spec to this file.")],
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
    examples: Annotated[int, Option(min=1, metavar="N", help="Require the draft to pass N examples.")] = 100,
    seconds: Annotated[
        float, Option(min=1, metavar="N", help="Search for up to N seconds of processor time.")
    ] = SEARCH_SECONDS,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
) -> None:
    """Draft a spec for a model type, and fuzz it.

    The exit status is 1 if the best draft does not pass.

    The search ignores the type's own spec, and the specs that extend it.
    """
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise RequestError(f"{output} cannot be written. Give -o a file in a folder that exists.")
    if output.exists() and not force:
        raise RequestError(f"{output} already exists. To overwrite it, pass --force.")

    from specloom.parity.reference import find_reference, quietly
    from specloom.parity.synthesize.library import SpecLibrary
    from specloom.parity.synthesize.synthesis import model_type_of, synthesize_spec

    with quietly():
        reference = find_reference(imported(target), target, trust_remote_code)
    library = SpecLibrary.registered(without=[model_type_of(reference)])
    result = synthesize_spec(
        reference, output, library, examples, seconds, trust_remote_code, lambda text: print(text, file=sys.stderr)
    )
    if json:
        restrictions = {"refused": result.refused, "assumed": result.assumed, "unmatched": result.unmatched}
        options.print_json({"spec": str(output), "base": result.base, **restrictions, **result.report.to_dict()})
    else:
        print(result.report)
        for sentence in result.unmatched:
            print(sentence)
        written = "The spec" if result.report.passed else "The best draft"
        print(f"{written} is in {output}.")
    if not result.report.passed:
        raise typer.Exit(1)
