"""specloom list"""

import sys
from typing import Annotated

from typer import Option

from specloom.cli import options


def list_types(
    wrappers: Annotated[
        bool, Option("--wrappers", help="List instead the multimodal types that load as their text model's spec.")
    ] = False,
    json: options.Json = False,
) -> None:
    """List the registered model types."""
    from specloom.registry import discovery
    from specloom.registry.wrappers.wrapping import wrapper_types

    for problem in discovery.problems():
        print(f"warning: {problem}", file=sys.stderr)
    names = wrapper_types() if wrappers else discovery.model_types()
    if json:
        options.print_json(names)
    else:
        print("\n".join(names))
