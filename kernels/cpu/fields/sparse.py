"""The native fields of the operations in kernels/ops/sparse.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.PoolPages: {
        "batch": "Batch",
        "table": "Indices",
        "pages": "KvPages",
        "out": "Floats",
        "block": "i64",
        "bias": "Floats",
    },
    ops.ScorePages: {
        "table": "Indices",
        "sequence_of": "Indices",
        "positions": "Indices",
        "q": "Floats",
        "keys": "KvPages",
        "out": "Floats",
        "block": "i64",
        "pooled": "i64",
        "rectified": "i64",
        "weights": "Floats",
    },
    ops.TopBlocks: {
        "positions": "Indices",
        "scores": "Floats",
        "out": "Indices",
        "count": "i64",
        "block": "i64",
        "pooled": "i64",
        "local": "i64",
        "tail": "i64",
    },
}
