"""Comparing a kernel with the reference the first time that a device is to run it.

A verdict lasts for the process. A pass is also noted in Triton's cache folder, under a name that changes with the
GPU, the versions of torch and Triton, and the kernels' source. A failure is tried afresh by the next process.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import triton
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.layouts import Joined, Layout
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.triton.linear import by_torch
from specloom.kernels.triton.samples import INDICES, MEMORY, PER_PAIR, PER_TOKEN, Sample, steps_for
from specloom.kernels.triton.tiles import readable, rows_of

# Fractions of a result's largest magnitude. They leave room for rounding, and none for a wrong index or a missed term.
TOLERANCES = {torch.float32: 4e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
DECODED_AT_ONCE = 2**23  # weights

Run = Callable[[Sequence[ops.Op]], None]

_ANY_LENGTH = PER_TOKEN | INDICES | PER_PAIR | MEMORY
_verdicts: dict[Hashable, str | None] = {}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def fault(listed: Sequence[ops.Op], device: torch.device, run: Run) -> str | None:
    """What is wrong with the way that `run` does operations like these, if anything."""
    if isinstance(listed[0], ops.Linear) and by_torch(listed[0]) and listed[0].bias is None:
        return None
    signature = tuple((op.name, *(_describe(*field) for field in vars(op).items())) for op in listed)
    if (device, signature) not in _verdicts:
        name = hashlib.sha256(repr((device_name(device), _versions(), signature)).encode()).hexdigest()
        note = _notes() / name
        verdict = None if _noted(note) else _compare(listed, device, run)
        if verdict is None:
            with suppress(OSError):  # then it is only checked again
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        _verdicts[device, signature] = verdict
    return _verdicts[device, signature]


def _notes() -> Path:
    return Path(triton.knobs.cache.dir, "specloom-checked")


def _noted(note: Path) -> bool:
    with suppress(OSError):
        return note.exists()
    return False


@cache
def _versions() -> tuple[str, ...]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return str(torch.__version__), triton.__version__, hashlib.sha256(source).hexdigest()


def _describe(name: str, value: object) -> Hashable:
    """All of a field that stays the same from step to step and from layer to layer."""
    if isinstance(value, Joined):
        return tuple(_describe(name, segment) for segment in value.segments)
    if isinstance(value, Layout):
        return type(value).__name__, value.count, value.rows, value.columns, value.dtype, value.scheme
    if isinstance(value, Batch) or name == "table":
        return None
    if isinstance(value, Tensor):
        return tuple(value.shape[name in _ANY_LENGTH :]), value.dtype
    return repr(value)


def _compare(listed: Sequence[ops.Op], device: torch.device, run: Run) -> str | None:
    types = {value.dtype for op in listed for value in vars(op).values() if isinstance(value, Tensor | Layout)}
    tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in types)
    for runs in steps_for(listed[0]):
        ours = Sample(listed, runs, device)
        theirs = Sample(listed, runs, device)
        try:
            run(ours.ops)
            results = _results(ours)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise many kinds
            return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:300]}"
        ReferenceBackend().lower([part for op in theirs.ops for part in _in_parts(op)])()
        for actual, expected in zip(results, _results(theirs), strict=True):
            size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
            bound = max(tolerance * size, 1.0 if torch.int8 in types and size > 100 else 0.0)
            if not torch.allclose(actual, expected, rtol=0, atol=bound, equal_nan=True):
                return f"it is off by {float((actual - expected).abs().max()):.3g} in values of up to {size:.3g}"
    return None


def _in_parts(op: ops.Op) -> Iterator[ops.Op]:
    """Cuts a matmul by rows. The reference decodes its whole weight to float32, which may not fit on the GPU."""
    if not isinstance(op, ops.Linear):
        yield op
        return
    height = max(1, DECODED_AT_ONCE // op.weight.columns)
    for first in range(0, op.weight.rows, height):
        rows = slice(first, first + height)
        bias = None if op.bias is None else op.bias[:, rows]
        yield ops.Linear(op.x, rows_of(readable(op.weight), rows), bias, op.out[..., rows])


def _results(sample: Sample) -> list[Tensor]:
    if isinstance(op := sample.ops[0], ops.Route):  # the order within a row is free
        by_expert = torch.zeros_like(op.logits, device="cpu")
        return [by_expert.scatter(1, op.ids.cpu().long(), op.weights.cpu())]
    return [result.cpu().float() for result in sample.results]
