"""specloom list"""

import sys

from specloom.cli import options


def list_types(json: options.Json = False) -> None:
    """List the registered model types."""
    from specloom.registry import discovery

    for problem in discovery.problems():
        print(f"warning: {problem}", file=sys.stderr)
    if json:
        options.print_json(discovery.model_types())
    else:
        print("\n".join(discovery.model_types()))
