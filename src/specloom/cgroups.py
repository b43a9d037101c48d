"""The limits of the container that this process is in, from version 1 or 2 of Linux's control groups."""

from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")  # a container sees its own group here

_UNLIMITED = 2**62  # bytes: version 1 writes "no limit" as a number just under 2**63


def cpu_quota(mount: Path = MOUNT) -> float | None:
    """How many CPUs' worth of time the container may use. None where there is no quota."""
    words = _words(mount / "cpu.max")
    if not words:
        words = _words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us")
    match [_number(word) for word in words]:
        case [int(quota), int(period)] if quota and period:
            return quota / period
    return None


def memory_left(mount: Path = MOUNT) -> int | None:
    """The bytes that the container may still allocate. None where there is no limit.

    Cached files do not count as used, since the system can drop them.
    """
    versions = (
        (mount, "memory.max", "anon"),
        (mount / "memory", "memory.limit_in_bytes", "total_rss"),
    )
    for folder, limit_file, used_key in versions:
        limit = _number("".join(_words(folder / limit_file)))
        words = _words(folder / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        used = _number(statistics.get(used_key, ""))
        if limit is not None and used is not None and limit < _UNLIMITED:
            return max(0, limit - used)
    return None


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # the other version, or another system
        return []


def _number(word: str) -> int | None:
    """None for "max" and "-1", which mean that there is no limit."""
    return int(word) if word.isdecimal() else None
