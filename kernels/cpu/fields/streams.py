"""The native fields of the operations in kernels/ops/streams.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.MixStreams: {"streams": "Floats", "keep": "i64", "matrix": "Floats", "branch": "Floats", "gains": "Floats"},
    ops.ProjectStreams: {"x": "Floats", "weight": "Floats", "eps": "double", "out": "Floats"},
    ops.SumStreams: {"streams": "Floats", "weights": "Floats", "out": "Floats", "scale": "double"},
    ops.WeighStreams: {
        "logits": "Floats",
        "scale": "Floats",
        "offset": "Floats",
        "out": "Floats",
        "streams": "i64",
        "eps": "double",
        "write_scale": "double",
        "write_eps": "double",
        "iterations": "i64",
    },
}
