"""The native fields of the operations in kernels/ops/ngram.py."""

from specloom.kernels import ops

FIELDS: dict[type[ops.Op], dict[str, str]] = {}
