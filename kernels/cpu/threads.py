"""How many threads the native kernels use."""

import math
import os
from functools import cache
from pathlib import Path

import torch

from specloom.cgroups import cpu_quota

_SYSTEM = Path("/sys")
_SET_BY_ENVIRONMENT = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
_TORCH_DEFAULT = None if _SET_BY_ENVIRONMENT else torch.get_num_threads()


def thread_count() -> int:
    """torch's count, if someone has set it. Its default may include cores that a container cannot use."""
    threads = torch.get_num_threads()
    if threads == _TORCH_DEFAULT:
        return min(threads, usable_cores(_SYSTEM))
    return threads


@cache
def usable_cores(system: Path = _SYSTEM) -> int:
    """The physical cores in this process's affinity mask, and no more than its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len({_physical_core(system, cpu) for cpu in os.sched_getaffinity(0)})
    quota = cpu_quota(system / "fs/cgroup")
    return cores if quota is None else min(cores, math.ceil(quota))


def _physical_core(system: Path, cpu: int) -> str:
    """A name that the hyperthreads of one core have in common."""
    try:
        return (system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text().strip()
    except OSError:
        return str(cpu)
