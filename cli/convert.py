"""specloom convert"""

import os
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from specloom.cli import options


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help="A folder, a .gguf file or a hub id. It is not changed.")],
    target: Annotated[str, Argument(metavar="TARGET", help="A new folder, or an unfinished conversion to resume.")],
    quantize: Annotated[
        str, Option(metavar="PLAN", help="int8, int4, fp8, nvfp4, or by role: experts=int4,default=int8.")
    ] = "exact",
    spec: options.Spec = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Stream a checkpoint into a quantised one. If it is stopped, the same command resumes it."""
    from specloom.engine.execute.placement import in_units
    from specloom.tools.convert.conversion import convert as run

    flags = [("--quantize", quantize), ("--spec", spec), ("--revision", revision)]
    flags += [("--set", pair) for pair in overrides or ()]
    again = [os.path.abspath(source) if os.path.exists(source) else source]
    again += [word for flag, value in flags if value for word in (flag, value)]
    again += ["--trust-remote-code"] * trust_remote_code
    done = run(source, target, quantize, spec, revision, trust_remote_code, options.assignments(overrides), again)
    if json:
        options.print_json(asdict(done))
        return
    if not done.written:
        print(f"{target} was already converted.", file=sys.stderr)
    options.print_rows([("target", target), ("plan", done.plan), ("weights", in_units(done.file_bytes))])
