"""What each replica reserves of the machines that Ray has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specloom.errors import RequestError, ResourceError

MEMORY_SHARE = 0.75  # of a replica's part of the memory. The rest is for the processes themselves, and for Ray


class Reservation(NamedTuple):
    cpus: float
    gpus: float


def share_of(
    machines: Sequence[Mapping[str, float]],
    free: Mapping[str, float],
    count: int,
    loading: Mapping[str, Any],
    cpus: float | None = None,
) -> Reservation:
    """`machines` have Ray's resources, of which `free` is the sum that others have not reserved."""
    gpus = 0.0
    if _wants_gpus(loading, any(machine.get("GPU") for machine in machines)):
        ranks = _ranks(loading)
        gpus = _equal_share(machines, free, "GPU", count)
        if gpus < ranks and not (ranks == 1 and gpus):
            raise ResourceError(
                f"{count} replicas need {ranks} GPU{'s' * (ranks > 1)} each, on one machine, but Ray has "
                f"{free.get('GPU', 0):g} free. Use fewer replicas or ranks, or device cpu."
            )
        gpus = min(gpus, ranks)
        machines = [machine for machine in machines if machine.get("GPU")]
    most = _equal_share(machines, free, "CPU", count)
    if not most or (cpus or 0) > most:
        raise ResourceError(
            f"Ray has {free.get('CPU', 0):g} CPUs free, which leaves at most {most:g} for each of {count} replicas. "
            "Use fewer replicas, or fewer CPUs for each."
        )
    if gpus:  # GPUs say where a replica goes, so it asks for few enough CPUs to fit beside any
        most = min(most, _ranks(loading))
    return Reservation(cpus or most, gpus)


def _wants_gpus(loading: Mapping[str, Any], present: bool) -> bool:
    device = loading.get("device", "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise RequestError(
            f"with replicas, device must be auto, cpu or cuda, not {device!r:.40}: Ray gives each its GPUs. "
            "To keep Ray to some of them, set CUDA_VISIBLE_DEVICES."
        )
    return device == "cuda" or (device == "auto" and present and loading.get("backend") != "cpu")


def _ranks(loading: Mapping[str, Any]) -> int:
    ranks = loading.get("tensor_parallel")
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise RequestError(f"tensor_parallel must be a whole number from 1, not {ranks!r:.40}.")
    return ranks or 1


def _equal_share(machines: Sequence[Mapping[str, float]], free: Mapping[str, float], name: str, count: int) -> float:
    """The most that each of `count` can have on one machine. Ray takes a whole number, or a fraction of one."""
    sizes = [int(machine.get(name, 0)) for machine in machines]
    unreserved = int(free.get(name, 0))
    if not (units := min(unreserved, sum(sizes))):
        return 0
    for amount in range(units // count, 0, -1):
        if sum(size // amount for size in sizes) >= count:
            return amount
    return 1000 // math.ceil(count / units) / 1000
