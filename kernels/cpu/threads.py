"""How many threads the native kernels use."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from specloom.cgroups import cpu_quota

_SYSTEM = Path("/sys")
_SET_BY_ENVIRONMENT = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
_TORCH_DEFAULT = None if _SET_BY_ENVIRONMENT else torch.get_num_threads()


@dataclass(frozen=True)
class Census:
    """How a step would be divided among some number of threads."""

    threads: int
    barriers: int
    tasks: int
    seconds: float  # on one thread
    serial_seconds: float  # the part of that which is not divided
    ideal_seconds: float  # with a core for each thread, free barriers and no limit on bandwidth


def thread_count() -> int:
    """torch's count, if someone has set it. Its default may include cores that a container cannot use.

    Threads beyond the processors could only take turns, and would spend them waiting for each other.
    """
    threads = torch.get_num_threads()
    return min(threads, usable_cores(_SYSTEM) if threads == _TORCH_DEFAULT else usable_processors(_SYSTEM))


@cache
def usable_cores(system: Path = _SYSTEM) -> int:
    """The physical cores among the usable processors."""
    cores = len({_physical_core(system, cpu) for cpu in _processors()})
    return min(cores, usable_processors(system))


@cache
def usable_processors(system: Path = _SYSTEM) -> int:
    """The logical processors in this process's affinity mask, and no more than its container's quota."""
    quota = cpu_quota(system / "fs/cgroup")
    return len(_processors()) if quota is None else min(len(_processors()), math.ceil(quota))


def _processors() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _physical_core(system: Path, cpu: int) -> str:
    """A name that the hyperthreads of one core have in common."""
    try:
        return (system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text().strip()
    except OSError:
        return str(cpu)
