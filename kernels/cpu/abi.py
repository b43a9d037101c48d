"""The structs and numbers that Python and the native kernels exchange. This is their only definition.

`records.py` packs operations by these tables, and the C++ side is generated from them. After a change, run
`python -m specloom.kernels.cpu.generate_abi` and rebuild the kernels.
"""

from typing import get_args

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE
from specloom.kernels.cpu.fields import (
    attention,
    compressed,
    experts,
    linear,
    ngram,
    pointwise,
    recurrent,
    sampling,
    sparse,
    streams,
)
from specloom.kernels.schemes import BLOCK, SPAN, Code, ScaleType

PANEL = 16  # rows of a weight that are stored together; see panels.py

Fields = dict[str, str]  # each field's name and C++ type, in the order in memory; every scalar has eight bytes

CONSTANTS = {
    "none": (NONE, "in place of a page, a slot or an offset"),
    "page_size": (PAGE_SIZE, "tokens in a page of the KV cache"),
    "panel": (PANEL, "rows of a weight in a panel"),
    "code_block": (BLOCK, "columns in a block of quantised codes"),
    "span": (SPAN, "columns that have the same outer scale"),
}

# A member's number is its index.
ENUMS: dict[str, tuple[str, ...]] = {
    "Type": ("float32", "bfloat16", "float16"),
    "Code": ("none", *get_args(Code)),
    "ScaleType": get_args(ScaleType),
    "Function": get_args(ops.Function),
    "Scoring": ("sigmoid", "softmax", "sqrt_softplus"),
    "Ceiling": ("read", "float32", "bfloat16", "int8"),
    "Status": ("done", "bad_index", "no_resource"),
}

# The structs that operations are made of. `Floats`, `Indices` and `View` are tensors; see native/runtime/view.h.
OPERANDS: dict[str, Fields] = {
    "Scheme": {
        "code": "Code",  # none for a weight that is not quantised
        "scale_type": "ScaleType",
        "group": "i64",  # columns that have the same scale
        "spanned": "i64",  # whether `outer` has a value for each span, and not one for the row
        "unit": "double",  # what a step of the integer codes or levels stands for
        "levels": "const char*",  # a codebook's 64 bytes: 16 float32, or if they are whole units, 16 int8 four times
        "grid": "const std::uint32_t*",
        # Where each part of schemes.py starts, in bytes from the start of a panel, or NONE.
        "outer": "i64",
        "outer_minima": "i64",
        "scales": "i64",
        "minima": "i64",
        "zeros": "i64",
        "high": "i64",
        "signs": "i64",
        "codes": "i64",
    },
    "Weight": {
        "data": "const char*",
        "type": "Type",  # of the values or, if they are quantised, of the model
        "count": "i64",  # matrices in the stack
        "rows": "i64",
        "columns": "i64",
        "panel_bytes": "i64",
        "scheme": "Scheme",
    },
    "Batch": {
        "rows": "i64",
        "sequences": "i64",
        "positions": "const std::int32_t*",
        "horizons": "const std::int32_t*",
        "sequence_of": "const std::int32_t*",
        "save_slots": "const std::int32_t*",
        "starts": "const std::int32_t*",
        "source_slots": "const std::int32_t*",
        "target_slots": "const std::int32_t*",
    },
    "Activation": {
        "function": "Function",
        "slope": "double",
        "limit": "double",  # infinite if there is none
        "offset": "double",
        "limit_after": "i64",
        "silu_cap": "double",  # 0 if there is none
        "up_cap": "double",  # the same
    },
    "KvPages": {
        "view": "View<void>",  # [pages, heads, PAGE_SIZE, width]
        "type": "Type",
        "scales": "Floats",  # [pages, heads, PAGE_SIZE]; if present, the pages are int8 and `type` is ignored
    },
}

# An operation's kind is its index here. kernels/ops/ says what the fields mean. None becomes 0, or a view with no data.
_FAMILIES = (attention, compressed, experts, linear, ngram, pointwise, recurrent, sampling, sparse, streams)
OPERATIONS = {kind: fields for family in _FAMILIES for kind, fields in family.FIELDS.items()}
