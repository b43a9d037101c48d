"""Choosing the type, device and backend of a model, and knowing how much memory there is."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from specloom.errors import RequestError, ResourceError, did_you_mean
from specloom.kernels.backend import Backend
from specloom.kernels.cpu import CpuBackend, instruction_sets
from specloom.kernels.reference import ReferenceBackend

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BACKENDS = ("reference", "cpu")

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype
    device: torch.device
    backend: Backend

    @property
    def activation_dtype(self) -> torch.dtype:
        """A CPU's time goes to reading weights, so wide activations cost it nothing."""
        return self.dtype if self.device.type == "cuda" else torch.float32


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    if dtype == "auto":
        return None
    if dtype_name(dtype) not in DTYPES:
        raise RequestError(f'dtype must be auto, {", ".join(DTYPES)}, not "{dtype}".{did_you_mean(dtype, DTYPES)}')
    return DTYPES[dtype_name(dtype)]


def choose_device(device: str | torch.device, backend: str) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "meta"):
        raise RequestError(f'device must be auto, cpu, cuda or cuda:N, not "{device}".')
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ResourceError(f"there is no device {device}: torch finds {torch.cuda.device_count()} GPUs. Use cpu.")
    return chosen


def choose_backend(name: str, device: torch.device) -> Backend:
    if name not in ("auto", *BACKENDS):
        raise RequestError(f'backend must be auto, {" or ".join(BACKENDS)}, not "{name}".')
    if name == "cpu" and device.type == "cuda":
        raise ResourceError(f"the cpu backend cannot run on {device}. Use device cpu.")
    if name == "auto" and device.type != "cuda" and not instruction_sets():
        _say_not_built()
    elif name == "cpu" or (name == "auto" and device.type != "cuda"):
        return CpuBackend()
    return ReferenceBackend()


@cache
def _say_not_built() -> None:
    logging.getLogger("specloom").warning(
        "The native CPU kernels were not built, so the slower reference backend is in use. "
        "To get them, install a C++ compiler and then specloom again."
    )


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    try:  # a container's limit, against which cached files do not count since they can be dropped
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(stat["anon"]))
    except (OSError, ValueError, KeyError):
        return available


def in_units(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
