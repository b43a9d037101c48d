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
        str,
        Argument(metavar="TARGET", help="Name a new folder, a new .gguf file, or an unfinished conversion to resume."),
    ],
    quantize: Annotated[str, Option(metavar="PLAN", help=options.QUANTIZE_HELP)] = "exact",
    spec: options.Spec = None,
    adapter: options.Adapter = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Write a quantised copy of a checkpoint, as a folder or as one GGUF file.

    If writing a folder is stopped, the same command resumes it.
    """
    from specloom.engine.execute.placement import in_units
    from specloom.engine.gguf.choosing import has_suffix
    from specloom.tools.convert.conversion import convert as run
    from specloom.weights.text_files import user_path

    changes = options.assignments(overrides)
    if has_suffix(target) and not os.path.isdir(user_path(target)):
        from specloom.tools.convert.gguf_file import convert_to_gguf

        done = convert_to_gguf(
            source,
            target,
            quantize=quantize,
            spec=spec,
            adapter=adapter,
            tokenizer=tokenizer,
            revision=revision,
            trust_remote_code=trust_remote_code,
            config_overrides=changes,
        )
    else:
        # The arguments that a message gives for resuming the conversion.
        again = [_from_anywhere(source)]
        flags = [("--quantize", quantize), ("--spec", spec), ("--revision", revision)]
        flags += [("--tokenizer", tokenizer and _from_anywhere(tokenizer))]
        flags += [("--adapter", adapter and _from_anywhere(adapter))]
        flags += [("--set", pair) for pair in overrides or ()]
        for flag, value in flags:
            if value:
                again += [flag, value]
        if trust_remote_code:
            again.append("--trust-remote-code")
        done = run(source, target, quantize, spec, revision, trust_remote_code, changes, again, tokenizer, adapter)
    if json:
        options.print_json(asdict(done))
        return
    if not done.written:
        print(f"{target} was already converted.", file=sys.stderr)
    options.print_rows([("target", target), ("plan", done.plan), ("weights", in_units(done.file_bytes))])


def _from_anywhere(place: str) -> str:
    return os.path.abspath(place) if os.path.exists(place) else place
