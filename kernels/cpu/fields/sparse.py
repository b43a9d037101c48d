"""The native fields of the operations in kernels/ops/sparse.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {}
