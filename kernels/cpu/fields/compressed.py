"""The native fields of the operations in kernels/ops/compressed.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.AttendCompressed: {
        "batch": "Batch",
        "table": "Indices",
        "q": "Floats",
        "keys": "KvPages",
        "window": "i64",
        "block_table": "Indices",
        "pages": "KvPages",
        "block": "i64",
        "chosen": "Indices",
        "sinks": "Floats",
        "scale": "double",
        "out": "Floats",
    },
    ops.Compress: {"batch": "Batch", "table": "Indices", "pages": "KvPages", "bias": "Floats", "out": "Floats"},
    ops.WriteBlocks: {"batch": "Batch", "table": "Indices", "x": "Floats", "pages": "KvPages", "block": "i64"},
}
