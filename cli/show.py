"""specloom show"""

from typing import Annotated

from typer import Argument, Option


def show(
    spec: Annotated[str, Argument(metavar="TYPE", help="Name a model type or a spec file.")],
    diagram: Annotated[bool, Option("--diagram", help="Print the layers, norms and tensors as a tree.")] = False,
) -> None:
    """Print a spec, with what it extends filled in.

    The output is itself a valid spec file.
    """
    from specloom.registry.spec import load_spec

    if diagram:
        from specloom.registry.export.diagram import draw

        print(draw(load_spec(spec)))
    else:
        print(load_spec(spec).to_yaml(), end="")
