"""How replicas divide the CPUs, GPUs and memory of their machines."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil

from specloom.cgroups import cpu_quota, memory_left
from specloom.errors import RequestError, ResourceError

_MEMORY_SHARE = 0.75  # of a replica's part of the memory. The rest is left for Python, the front and Ray

Resources = Mapping[str, float]  # under Ray's names: "CPU", "GPU", and "memory" in bytes


class Reservation(NamedTuple):
    """What one replica gets. Each is a whole number, or a fraction of one."""

    cpus: float
    gpus: float


def this_machine(loading: Mapping[str, Any]) -> Resources:
    """CPUs are counted as Ray counts them, with hyperthreads, so that --replica-cpus has one meaning."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota()
    if quota is not None:
        cpus = min(cpus, math.ceil(quota))

    memory = psutil.virtual_memory().available
    left = memory_left()
    if left is not None:
        memory = min(memory, left)

    gpus = 0
    if _wants_gpus(loading, present=True):
        import torch  # it takes seconds, and the front has no other use for it

        gpus = torch.cuda.device_count()
    return {"CPU": cpus, "GPU": gpus, "memory": memory}


def share_of(
    machines: Sequence[Resources],
    free: Resources,
    count: int,
    loading: Mapping[str, Any],
    cpus: float | None = None,
) -> Reservation:
    """An equal share for each of `count` replicas. `free` is what others have not reserved, over all machines."""
    gpus = 0.0
    if _wants_gpus(loading, any(machine.get("GPU") for machine in machines)):
        ranks = _ranks(loading)
        gpus = _equal_share(machines, free, "GPU", count)
        shares_a_gpu = ranks == 1 and gpus > 0
        if gpus < ranks and not shares_a_gpu:
            needed = "1 GPU" if ranks == 1 else f"{ranks} GPUs"
            raise ResourceError(
                f"{count} replicas need {needed} each, on one machine, but the number free is "
                f"{free.get('GPU', 0):g}. Use fewer replicas or ranks, or device cpu."
            )
        gpus = min(gpus, ranks)
        machines = [machine for machine in machines if machine.get("GPU")]
    most = _equal_share(machines, free, "CPU", count)
    if not most or (cpus or 0) > most:
        raise ResourceError(
            f"the number of free CPUs is {free.get('CPU', 0):g}, which leaves at most {most:g} for each of "
            f"{count} replicas. Use fewer replicas, or fewer CPUs for each."
        )
    if gpus:  # the GPUs decide where a replica goes, so it asks for few enough CPUs to fit beside any of them
        most = min(most, _ranks(loading))
    return Reservation(cpus or most, gpus)


def gpus_of(index: int, share: Reservation, present: int) -> list[int]:
    """Which of one machine's GPUs replica `index` gets. On a cluster, Ray chooses."""
    if not share.gpus:
        return []
    if share.gpus < 1:
        return [index % present]
    each = int(share.gpus)
    return list(range(index * each, (index + 1) * each))


def keep_within(share: Reservation, machine: Resources, loading: Mapping[str, Any]) -> dict[str, Any]:
    """Limits this process's threads to the replica's share, and returns options for `load` that limit its memory."""
    import torch

    from specloom.kernels.cpu.threads import usable_cores

    fraction = share.cpus / machine["CPU"]
    cores = round(fraction * usable_cores())
    torch.set_num_threads(max(1, min(torch.get_num_threads(), cores)))

    memory = loading.get("memory")
    if memory is None and 0 < share.gpus < 1:
        _, total = torch.cuda.mem_get_info()
        memory = int(_MEMORY_SHARE * share.gpus * total)
    elif memory is None and not share.gpus and fraction < 1:
        memory = int(_MEMORY_SHARE * fraction * machine["memory"] / _ranks(loading))
    return {**loading, "device": "cuda" if share.gpus else "cpu", "memory": memory}


def _wants_gpus(loading: Mapping[str, Any], present: bool) -> bool:
    device = loading.get("device", "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise RequestError(
            f"with replicas, device must be auto, cpu or cuda, not {device!r:.40}: each is given its GPUs. "
            "To use only some of them, set CUDA_VISIBLE_DEVICES."
        )
    return device == "cuda" or (device == "auto" and present and loading.get("backend") != "cpu")


def _ranks(loading: Mapping[str, Any]) -> int:
    ranks = loading.get("tensor_parallel")
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise RequestError(f"tensor_parallel must be a whole number from 1, not {ranks!r:.40}.")
    return ranks or 1


def _equal_share(machines: Sequence[Resources], free: Resources, name: str, count: int) -> float:
    """The most of one resource that each of `count` replicas can have, given that none spans two machines."""
    sizes = [int(machine.get(name, 0)) for machine in machines]
    unreserved = int(free.get(name, 0))
    units = min(unreserved, sum(sizes))
    if not units:
        return 0
    for amount in range(units // count, 0, -1):
        if sum(size // amount for size in sizes) >= count:
            return amount
    replicas_per_unit = math.ceil(count / units)
    return math.floor(1000 / replicas_per_unit) / 1000  # rounded down, so that the fractions never sum to over 1
