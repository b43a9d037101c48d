"""The limits that `ulimit` sets on a process's memory. They count what is reserved, whether or not it is written."""

import errno
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from specloom.errors import ResourceError

# Each with its name, and the field of psutil's `memory_info` that it bounds.
_KINDS = (
    (resource.RLIMIT_AS, "address-space limit (RLIMIT_AS, ulimit -v)", "vms"),
    (resource.RLIMIT_DATA, "data limit (RLIMIT_DATA, ulimit -d)", "data"),
)
# How torch, C++, the threading module and the dynamic loader say that memory was refused.
_REFUSALS = ("allocate memory", "bad_alloc", "can't start new thread", "failed to map segment", "cannot map zero-fill")


class ProcessLimit(NamedTuple):
    name: str
    size: int  # bytes
    left: int

    def __str__(self) -> str:
        return f"this process's {self.name} of {self.size / 2**30:.1f} GiB"


def tightest_limit() -> ProcessLimit | None:
    """None where there is none. Only Linux enforces them."""
    limits = []
    for kind, name, field in _KINDS if sys.platform == "linux" else ():
        size, _ = resource.getrlimit(kind)
        if size != resource.RLIM_INFINITY:
            limits.append(ProcessLimit(name, size, size - getattr(psutil.Process().memory_info(), field)))
    return min(limits, key=lambda limit: limit.left, default=None)


@contextmanager
def within_limits(what: str, remedies: str) -> Iterator[None]:
    """Turns an allocation for `what` that fails under a limit into an error that names the limit."""
    try:
        yield
    except Exception as error:
        if _was_refused(error) and (limit := tightest_limit()) and limit.name not in str(error):
            raise ResourceError(f"{limit} leaves no room for {what}. Raise the limit, or use {remedies}.") from error
        raise


def _was_refused(error: BaseException) -> bool:
    """A reader may have reported it as a fault of its file, so the cause counts too."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    if isinstance(error, RuntimeError | ImportError | OSError) and any(words in str(error) for words in _REFUSALS):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and _was_refused(cause)
