"""specloom tiny"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specloom.cli import options
from specloom.cli.fuzz import imported, require_new_folder

_MOST_SEED = 2**32


def tiny(
    target: Annotated[str, Argument(metavar="TYPE_OR_SPEC", help="Name a model type or a spec file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Write to this new folder.")],
    seed: Annotated[int, Option(min=0, max=_MOST_SEED, metavar="N", help="Choose the weights and the input.")] = 0,
    overrides: options.Overrides = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="Take the model from this folder, hub id, type or module:Class."),
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write a tiny random checkpoint, with the expected values after every layer.

    It is for the tests of a port to another engine.
    """
    require_new_folder(output, "-o")
    changes = options.assignments(overrides)

    from specloom.parity.against.engines import INPUT
    from specloom.parity.against.folders import EXPECTED, write_tiny
    from specloom.parity.fuzz.fuzzing import Fuzzer

    space = Fuzzer.of(target, imported(reference), "reference", trust_remote_code).space
    write_tiny(space, output, seed, changes)
    print(f"A tiny {space.model_type} is in {output}. {INPUT} has its input, and {EXPECTED} the values that follow.")
