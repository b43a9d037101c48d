"""The native fields of the operations in kernels/ops/experts.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.Experts: {
        "x": "Floats",
        "ids": "Indices",
        "weights": "Floats",
        "slots": "Indices",
        "up": "Weight",
        "more_up": "Weight",
        "up_bias": "Floats",
        "down": "Weight",
        "down_bias": "Floats",
        "activation": "Activation",
        "inner": "Floats",
        "outer": "Floats",
        "out": "Floats",
        "weight_input": "i64",
        "accumulate": "i64",
    },
    ops.Route: {
        "logits": "Floats",
        "ids": "Indices",
        "weights": "Floats",
        "scoring": "Scoring",
        "bias": "Floats",
        "groups": "i64",
        "top_groups": "i64",
        "group_best": "i64",
        "renormalize": "i64",
        "eps": "double",
        "scale": "double",
    },
}
