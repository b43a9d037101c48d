"""The native fields of the operations in kernels/ops/linear.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.Embed: {
        "table": "Weight",
        "ids": "Indices",
        "out": "Floats",
        "scale": "double",
        "offset": "i64",
        "accumulate": "i64",
    },
    ops.Gather: {"x": "Floats", "rows": "Indices", "out": "Floats"},
    ops.Linear: {"x": "Floats", "weight": "Weight", "bias": "Floats", "out": "Floats"},
    ops.Reorder: {"x": "Floats", "columns": "Indices", "out": "Floats"},
}
