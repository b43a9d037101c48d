"""The native fields of the operations in kernels/ops/pointwise.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.Activate: {"activation": "Activation", "x": "Floats", "y": "Floats", "out": "Floats"},
    ops.Add: {"x": "Floats", "y": "Floats", "out": "Floats", "x_scale": "double", "y_scale": "double"},
    ops.Limit: {"x": "Floats", "bound": "double", "soft": "i64"},
    ops.Norm: {
        "x": "Floats",
        "weight": "Floats",
        "bias": "Floats",
        "eps": "double",
        "out": "Floats",
        "center": "i64",
        "gate": "Floats",
        "gate_activation": "Activation",
        "gate_first": "i64",
    },
}
