"""specloom show"""

from typing import Annotated

from typer import Argument


def show(spec: Annotated[str, Argument(metavar="TYPE", help="A model type, or a spec file.")]) -> None:
    """A spec with `extends` resolved: itself a valid spec file."""
    from specloom.registry.spec import load_spec

    print(load_spec(spec).to_yaml(), end="")
