"""The native fields of the operations in kernels/ops/ngram.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.HashNgrams: {
        "batch": "Batch",
        "ids": "Indices",
        "multipliers": "Indices",
        "sizes": "Indices",
        "offsets": "Indices",
        "boundary": "i64",
        "state": "Floats",
        "rows": "Indices",
    },
    ops.MatchGate: {"q": "Floats", "k": "Floats", "v": "Floats", "floor": "double", "out": "Floats"},
}
