"""Which of a model's parameters a config says are quantised."""

from collections.abc import Iterator

from specloom.blocks.core.parameters import Parameter
from specloom.weights.mapping.plan import Planner
from specloom.weights.readers.quantized.description import Encoding, Quantization

TABLES = ("embedding", "positions", "layer_table")


def module_of(name: str) -> str:
    """As a config's lists name what holds this weight."""
    return name.removesuffix(".weight")


def expect_storage(quantization: Quantization | None, planner: Planner) -> None:
    """Give bands the storage that the config alone suggests, to plan memory. Where it is unclear, they are packed."""
    for parameter, encoding in _expected(quantization, planner) if quantization else ():
        assert parameter.band and parameter.columns
        band = parameter.band
        columns = parameter.columns.size
        band.storage = encoding.scheme(encoding.blocks[0], columns, encoding.scale, encoding.zeros)
        band.reordered = bool(band.storage) and encoding.ordered and 0 < encoding.blocks[0][1] < columns


def _expected(quantization: Quantization, planner: Planner) -> Iterator[tuple[Parameter, Encoding]]:
    for parameter in planner.parameters:
        role = parameter.role
        ways = list(planner.ways(parameter))
        if not (parameter.band and ways) or role == "router" or (role == "head" and not quantization.head):
            continue
        way = next((way for way in ways if "{expert}" in way.name), ways[0])  # as most makers store experts
        encoding = quantization.encoding(module_of(way.name.replace("{expert}", "0")), role in TABLES)
        if encoding and (parameter.stack or encoding.layout != "blocks"):
            yield parameter, encoding
