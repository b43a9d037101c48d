"""specloom convert"""

import os
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from specloom.cli import options


def convert(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="Name a folder, a .gguf file or a hub id. It is not changed.")
    ],
    target: Annotated[
        str, Argument(metavar="TARGET", help="Name a new folder, or an unfinished conversion to resume.")
    ],
    quantize: Annotated[str, Option(metavar="PLAN", help=options.QUANTIZE_HELP)] = "exact",
    spec: options.Spec = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Write a quantised copy of a checkpoint.

    If it is stopped, the same command resumes it.
    """
    from specloom.engine.execute.placement import in_units
    from specloom.tools.convert.conversion import convert as run

    # The arguments that a message gives for resuming the conversion.
    again = [os.path.abspath(source) if os.path.exists(source) else source]
    flags = [("--quantize", quantize), ("--spec", spec), ("--revision", revision)]
    flags += [("--set", pair) for pair in overrides or ()]
    for flag, value in flags:
        if value:
            again += [flag, value]
    if trust_remote_code:
        again.append("--trust-remote-code")
    done = run(source, target, quantize, spec, revision, trust_remote_code, options.assignments(overrides), again)
    if json:
        options.print_json(asdict(done))
        return
    if not done.written:
        print(f"{target} was already converted.", file=sys.stderr)
    options.print_rows([("target", target), ("plan", done.plan), ("weights", in_units(done.file_bytes))])
