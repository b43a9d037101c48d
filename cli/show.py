"""specloom show"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specloom.cli import options
from specloom.cli.subjects import names_a_model, subject
from specloom.errors import RequestError


def show(
    target: Annotated[
        str, Argument(metavar="TYPE_OR_MODEL", help="Name a model type, a spec file, a config or a model.")
    ],
    diagram: Annotated[bool, Option("--diagram", help="Print the layers, norms and tensors as a tree.")] = False,
    svg: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the layers, with their blocks and sizes, in this file.")
    ] = None,
    spec: options.Spec = None,
) -> None:
    """Print a spec, with what it extends filled in, or draw a model.

    The printed spec is itself a valid spec file.
    """
    from specloom.registry.spec import load_spec

    if svg:
        from specloom.registry.export.picture import picture

        _write(svg.expanduser(), picture(*subject(target, spec)))
        if not diagram:
            return
    found = subject(target, spec).blueprint.spec if names_a_model(target) else load_spec(spec or target)
    if diagram:
        from specloom.registry.export.diagram import draw

        print(draw(found))
    else:
        print(found.to_yaml(), end="")


def _write(path: Path, text: str) -> None:
    partial = path.parent / f".{path.name}.partial"
    try:
        partial.write_text(text, encoding="utf-8")
        os.replace(partial, path)
    except OSError as cause:
        if os.path.exists(partial):
            partial.unlink()
        raise RequestError(f"{path} cannot be written: {cause.strerror}.") from None
