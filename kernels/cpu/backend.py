"""Lowers a list of operations to calls of the native kernels."""

import os
from array import array
from collections.abc import Sequence

import torch

from specloom.errors import ResourceError
from specloom.kernels.backend import LONGEST_CPU_LAUNCH, Backend, Launch
from specloom.kernels.cpu import library
from specloom.kernels.cpu.arena import Arena
from specloom.kernels.cpu.panels import Panels
from specloom.kernels.cpu.records import TYPES, Declined, Records
from specloom.kernels.cpu.threads import thread_count
from specloom.kernels.layouts import Layout
from specloom.kernels.ops import Op
from specloom.kernels.schemes import Scheme


class CpuBackend(Backend):
    name = "cpu"
    longest_launch = LONGEST_CPU_LAUNCH
    grain = 10_000  # cycles, roughly: a shorter operation is not worth dividing among threads

    def __init__(self, isa: str | None = None) -> None:
        available = library.instruction_sets()
        if not available:
            raise ResourceError(
                "the native CPU kernels were not built. Install a C++ compiler, then reinstall specloom."
            )
        self.isa = isa or os.environ.get("SPECLOOM_CPU_ISA") or available[0]
        if self.isa not in available:
            raise ResourceError(
                f'this machine cannot run the instruction set "{self.isa}", or its kernels were not built. '
                f"Set SPECLOOM_CPU_ISA to one of {', '.join(available)}, or unset it."
            )
        self.library = library.load(self.isa)
        self._arena = Arena()

    def allocate(self, count: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Layout:
        if dtype not in TYPES or device.type not in ("cpu", "meta"):
            return super().allocate(count, rows, columns, dtype, device)
        return Panels((count, rows, columns), dtype, None, device, self.library, self._arena)

    def allocate_packed(
        self, count: int, rows: int, columns: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> Layout:
        if dtype not in TYPES or device.type not in ("cpu", "meta"):
            return super().allocate_packed(count, rows, columns, scheme, dtype, device)
        return Panels((count, rows, columns), dtype, scheme, device, self.library, self._arena)

    def declines(self, op: Op) -> str | None:
        try:
            Records([op])
        except Declined as reason:
            return str(reason)
        return None

    def lower(self, ops: Sequence[Op]) -> Launch:
        records = Records(ops)
        words = records.words()
        on_meta = records.on_meta
        kept = list(ops)  # the records hold bare addresses, so the launch must keep the buffers alive

        def launch() -> None:
            if on_meta:
                raise ValueError("operations on the meta device cannot be run")
            self.library.run(words, len(kept), thread_count(), self.grain)

        return launch

    def seconds(self, ops: Sequence[Op]) -> list[float]:
        """Runs the operations in one launch, and gives the time of each."""
        times = array("d", bytes(8 * len(ops)))
        self.library.run(Records(ops).words(), len(ops), thread_count(), self.grain, times.buffer_info()[0])
        return list(times)
