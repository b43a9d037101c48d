"""The native fields of the operations in kernels/ops/recurrent.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.Convolve: {
        "batch": "Batch",
        "x": "Floats",
        "weight": "Floats",
        "bias": "Floats",
        "activation": "Activation",
        "state": "Floats",
        "out": "Floats",
    },
    ops.DeltaRule: {
        "batch": "Batch",
        "q": "Floats",
        "k": "Floats",
        "v": "Floats",
        "decay": "Floats",
        "beta": "Floats",
        "log_rate": "Floats",
        "decay_bias": "Floats",
        "state": "Floats",
        "out": "Floats",
        "beta_scale": "double",
    },
    ops.Scan: {
        "batch": "Batch",
        "x": "Floats",
        "b": "Floats",
        "c": "Floats",
        "step": "Floats",
        "log_rate": "Floats",
        "step_bias": "Floats",
        "skip": "Floats",
        "state": "Floats",
        "out": "Floats",
        "step_range": "Pair",
    },
}
