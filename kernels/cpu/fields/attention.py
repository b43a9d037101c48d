"""The native fields of the operations in kernels/ops/attention.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.Angles: {
        "batch": "Batch",
        "frequencies": "Floats",
        "scales": "Pair",
        "threshold": "i64",
        "out": "Floats",
        "block": "i64",
        "shifts": "Indices",
    },
    ops.Attend: {
        "batch": "Batch",
        "table": "Indices",
        "q": "Floats",
        "keys": "KvPages",
        "values": "KvPages",
        "out": "Floats",
        "scale": "double",
        "window": "i64",
        "chunk": "i64",
        "soft_cap": "double",
        "slopes": "Floats",
        "sinks": "Floats",
        "chosen": "Indices",
        "block": "i64",
        "distance_bias": "Floats",
        "row_sinks": "Floats",
        "both_ways": "i64",
        "spans": "Indices",
        "bias_ahead": "i64",
        "bfloat16_model": "i64",
    },
    ops.ExpandPages: {
        "batch": "Batch",
        "table": "Indices",
        "pages": "KvPages",
        "k": "Weight",
        "v": "Weight",
        "first_head": "i64",
        "keys": "KvPages",
        "values": "KvPages",
    },
    ops.Rotate: {"x": "Floats", "angles": "Floats", "interleaved": "i64"},
    ops.WritePages: {"batch": "Batch", "table": "Indices", "x": "Floats", "pages": "KvPages"},
}
