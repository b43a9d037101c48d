"""How many threads the native kernels use."""

import math
import os
from functools import cache
from pathlib import Path

import torch

_SYSTEM = Path("/sys")
_UNASKED = None if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() else torch.get_num_threads()


def thread_count() -> int:
    """torch's, if someone has set that. Its default may count cores that a container cannot use."""
    threads = torch.get_num_threads()
    return min(threads, usable_cores(_SYSTEM)) if threads == _UNASKED else threads


@cache
def usable_cores(system: Path) -> int:
    """The physical cores in this process's affinity mask, and no more than its control group's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_text(system / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    group = system / "fs/cgroup"
    quota = _text(group / "cpu.max").split() or [_text(group / f"cpu/cpu.cfs_{key}_us") for key in ("quota", "period")]
    if len(quota) == 2 and all(number.isdigit() and int(number) for number in quota):
        return min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
