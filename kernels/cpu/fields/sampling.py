"""The native fields of the operation in kernels/ops/sampling.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {
    ops.DrawTokens: {
        "logits": "Floats",
        "logit_rows": "Indices",
        "settings": "Floats",
        "top_k": "Indices",
        "starts": "Indices",
        "adjusted": "Indices",
        "adjustments": "Floats",
        "mask_of": "Indices",
        "masks": "Indices",
        "out": "Indices",
    },
}
