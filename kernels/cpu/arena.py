"""Zeroed memory for weights, on huge pages where the system has them. A page takes no memory until it is written."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from specloom.errors import ResourceError

HUGE_PAGE = 2 << 20  # bytes
_SMALL = 128 << 10  # less than this comes from the heap, so that a tiny model takes no huge page
_SHARED = 8 * HUGE_PAGE  # smaller tensors share a region, so that few of their pages are only partly used
_LINE = 64


class Arena:
    """A region returns to the system with the last tensor in it."""

    def __init__(self) -> None:
        self._open: Callable[[], Region | None] = lambda: None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type == "meta" or size < _SMALL:
            return torch.zeros(shape, dtype=dtype, device=device)
        region = Region.of(size) if size >= _SHARED else self._open()
        if region is None or region.free < size:
            region = Region.of(8 * _SHARED)
            self._open = weakref.ref(region)
        return region.take(size).view(dtype).view(shape)


class Region(mmap.mmap):
    free: int  # bytes
    _next: int

    @staticmethod
    def of(size: int) -> "Region":
        try:
            region = Region(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ResourceError(f"there is no room for {size / 2**30:.1f} GiB of weights: {error}") from error
        region.free = size
        region._next = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE
        if hasattr(mmap, "MADV_HUGEPAGE"):
            # The tail stays on small pages, so that no memory is wasted. Some kernels refuse the advice.
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE, region._next, size - size % HUGE_PAGE)
        return region

    def take(self, size: int) -> Tensor:
        taken = torch.frombuffer(self, dtype=torch.uint8, count=size, offset=self._next)
        padded = size + -size % _LINE
        self.free -= padded
        self._next += padded
        return taken


def keep_on_small_pages(tensor: Tensor) -> None:
    """For memory that is written here and there, on a system that gives huge pages unasked."""
    if hasattr(mmap, "MADV_NOHUGEPAGE") and tensor.nbytes >= HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_NOHUGEPAGE)
