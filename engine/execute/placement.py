"""Choosing the type, device and backend of a model, and knowing how much memory there is."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Decoder
from specloom.cgroups import memory_left
from specloom.errors import RequestError, ResourceError, did_you_mean
from specloom.kernels.backend import Backend
from specloom.kernels.cpu import CpuBackend, instruction_sets
from specloom.kernels.cpu.threads import thread_count
from specloom.kernels.layouts import HostRows, Layout, Packed
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.schemes import Scheme
from specloom.limits import ProcessLimit, tightest_limit, within_limits

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BACKENDS = ("reference", "cpu", "triton")
LEAST_CAPABILITY = (8, 0)  # before it, the kernels get no tensor cores and outgrow shared memory

# What a limit on the process must leave beside the memory plan, in bytes.
LIMIT_HEADROOM = 2**29  # the tokenizer and its libraries, reading, and the last region of weights
THREAD_HEADROOM = 2**24  # for each thread that computes: its stack and scratch


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype
    device: torch.device
    backend: Backend
    cuda_graphs: bool = True
    host_embedding: bool = False  # whether a GPU's embedding table stays in host memory
    room: int | None = None  # bytes, for one of several ranks: its part of the memory that is free

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.backend.activation_dtype(self.dtype, self.device)

    def allocate_weights(self, decoder: Decoder) -> None:
        weights = decoder.weights.resident()
        table = decoder.embedding.table
        if self.host_embedding:
            table.segments = [_pinned_table(decoder, self.dtype)]
            weights = replace(weights, matrices={m: bias for m, bias in weights.matrices.items() if m is not table})
        remedies = "a 16-bit dtype or a smaller model"
        if self.device.type == "cuda":
            remedies = "a 16-bit dtype, embedding_device cpu or a smaller model"
        with out_of_memory(self.device, f"{in_units(weights.nbytes(self.dtype))} of weights", remedies):
            weights.allocate(self.backend, self.dtype, self.device)


def table_bytes(decoder: Decoder, dtype: torch.dtype) -> int:
    return sum(band.nbytes(dtype) for band in decoder.weights.bands[decoder.embedding.table])


class _PackedHostRows(Packed):
    """As HostRows, for a quantised table."""

    def take(self, rows: Tensor) -> Tensor:
        return super().take(rows.cpu()).to(rows.device)


def _pinned_table(decoder: Decoder, dtype: torch.dtype) -> Layout:
    table = decoder.embedding.table
    (band,) = decoder.weights.bands[table]
    if band.reordered:
        raise RequestError("this checkpoint's embedding table has reordered columns. Leave embedding_device out.")
    storage = band.storage or dtype
    try:
        if isinstance(storage, Scheme):
            data = torch.empty(1, table.rows, storage.row_bytes(table.columns), dtype=torch.uint8, pin_memory=True)
            return _PackedHostRows(data, table.columns, storage, dtype)
        return HostRows(torch.empty(1, table.rows, table.columns, dtype=storage, pin_memory=True))
    except RuntimeError as error:
        raise ResourceError(
            f"{in_units(table_bytes(decoder, dtype))} of host memory could not be pinned for the "
            "embedding table. Leave embedding_device out to keep the table on the GPU."
        ) from error


def choose_graphs(cuda_graphs: bool) -> bool:
    if type(cuda_graphs) is not bool:
        raise RequestError(f"cuda_graphs must be True or False, not {cuda_graphs!r}.")
    return cuda_graphs


def choose_host_embedding(embedding_device: str | torch.device | None, device: torch.device, decoder: Decoder) -> bool:
    """Whether the embedding table is to lie apart from the rest of the model."""
    if embedding_device is None or str(embedding_device) in (str(device), device.type):
        return False
    if str(embedding_device) != "cpu":
        raise RequestError(f'embedding_device must be cpu or the model\'s own device, not "{embedding_device}".')
    if device.type == "cuda" and decoder.head.options.tied:
        raise RequestError(
            "this model's head is tied to its embedding table, so every step reads all of the table "
            "and it must be on the GPU. Leave embedding_device out."
        )
    return device.type == "cuda"


@contextmanager
def out_of_memory(device: torch.device, what: str, remedies: str) -> Iterator[None]:
    """Turns a lack of memory for `what` into an error that gives a GPU's sizes, or the process's limit."""
    try:
        with within_limits(what, remedies):
            yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(device)
        raise ResourceError(
            f"{device} has no room for {what}: of its {in_units(total)}, this process holds "
            f"{in_units(torch.cuda.memory_reserved(device))} and {in_units(free)} is free. Use {remedies}."
        ) from None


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
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "meta"):
        raise RequestError(f'device must be auto, cpu, cuda or cuda:N, not "{device}".')
    refuse_forked_gpu(chosen)
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ResourceError(f"there is no device {device}: torch finds {torch.cuda.device_count()} GPUs. Use cpu.")
    if chosen.type == "cuda" and chosen.index is None:  # each thread has a current device of its own
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def refuse_forked_gpu(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda._is_in_bad_fork():
        raise ResourceError(
            "this process is a fork of one that had used CUDA, so it cannot use a GPU. "
            "Start it with multiprocessing's spawn method, or load the model with device cpu."
        )


def choose_backend(name: str, device: torch.device) -> Backend:
    if name not in ("auto", *BACKENDS):
        raise RequestError(f'backend must be auto, {", ".join(BACKENDS[:-1])} or {BACKENDS[-1]}, not "{name}".')
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        return _triton_backend(device, strict=name == "triton")
    if name == "cpu" and device.type == "cuda":
        raise ResourceError(f"the cpu backend cannot run on {device}. Use device cpu.")
    if name == "auto" and not instruction_sets():
        _say_not_built()
    elif name != "reference":
        return CpuBackend()
    return ReferenceBackend()


def _triton_backend(device: torch.device, strict: bool) -> Backend:
    if obstacle := _triton_obstacle(device):
        if strict:
            raise ResourceError(f"{obstacle}, or use backend auto.")
        logging.getLogger("specloom").warning("The slower reference backend is in use: %s.", obstacle)
        return ReferenceBackend()
    from specloom.kernels.triton import TritonBackend, interpreting

    if device.type == "cpu" and not interpreting():
        if "TRITON_INTERPRET" in os.environ:
            remedy = "set TRITON_INTERPRET=1 before triton is first imported"
        else:
            remedy = "set TRITON_INTERPRET=1 to test its kernels, slowly, on the CPU"
        if torch.cuda.is_available():
            raise ResourceError(f"the triton backend does not run on the CPU. Use device cuda, or {remedy}.")
        cause = "torch finds none" if torch.version.cuda else "this build of torch has no CUDA"
        raise ResourceError(f"the triton backend needs an NVIDIA GPU, and {cause}. Use backend auto, or {remedy}.")
    return TritonBackend(strict)


def _triton_obstacle(device: torch.device) -> str | None:
    """With its remedy."""
    if find_spec("triton") is None:
        return (
            "the triton backend needs the triton package, which is not installed. It exists for Linux only: "
            "run pip install triton there"
        )
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < LEAST_CAPABILITY:
        return "the triton backend needs a GPU of sm_80 or later, and {} is sm_{}{}. Choose another".format(
            device, *capability
        )
    return None


@cache
def _say_not_built() -> None:
    logging.getLogger("specloom").warning(
        "The native CPU kernels were not built, so the slower reference backend is in use. "
        "To get them, install a C++ compiler and then specloom again."
    )


def available_memory(device: torch.device, processes: int = 1) -> int:
    """For each of so many `processes`. They share the host's memory, but each has a GPU and limits of its own."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # the driver counts what torch has kept of a closed model as used
        return torch.cuda.mem_get_info(device)[0]
    free = _host_memory() // processes
    limit = tightest_limit()
    return min(free, _room_under(limit)) if limit else free


def binding_limit(device: torch.device) -> ProcessLimit | None:
    """The limit of this process, if it leaves less than the machine has free."""
    limit = tightest_limit() if device.type == "cpu" else None
    return limit if limit and _room_under(limit) < _host_memory() else None


def _room_under(limit: ProcessLimit) -> int:
    return max(0, limit.left - LIMIT_HEADROOM - THREAD_HEADROOM * thread_count())


def _host_memory() -> int:
    available = psutil.virtual_memory().available
    in_container = memory_left()
    return available if in_container is None else min(available, in_container)


def in_units(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
