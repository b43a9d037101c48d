"""specloom schema"""

from specloom.cli import options


def schema() -> None:
    """Print the JSON Schema of the spec format, for editors."""
    from specloom.registry.export.json_schema import spec_schema

    options.print_json(spec_schema())
