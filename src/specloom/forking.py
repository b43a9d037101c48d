"""Keeping a forked child usable. It inherits every lock and thread pool, but only the thread that forked."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_SOFT_PAUSE = 1  # omp_pause_soft

OwnerT = TypeVar("OwnerT")

_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_pool_ended = False  # at the latest fork


def after_fork(owner: OwnerT, repair: Callable[[OwnerT], None]) -> None:
    """For as long as `owner` lives, a child calls `repair(owner)` before anything else."""
    _repairs[owner] = repair


def _end_thread_pool() -> None:
    """OpenMP would have the child wait for threads that it lacks. Both sides start a new pool when they need one."""
    global _pool_ended
    if "torch" in sys.modules:
        import ctypes

        pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
        _pool_ended = pause is not None and pause(_SOFT_PAUSE) == 0


def _repair_child() -> None:
    _abandon_imports()
    _unlock_cached_properties()
    set_threads = getattr(sys.modules.get("torch"), "set_num_threads", None)
    if set_threads and not _pool_ended:  # a runtime from before OpenMP 5
        set_threads(1)
    for owner, repair in list(_repairs.items()):
        repair(owner)


def _abandon_imports() -> None:
    """Loading and the first requests import a lot. An import that another thread had begun counts as failed."""
    locks = sys.modules["_frozen_importlib"]._module_locks
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _unlock_cached_properties() -> None:
    """Before Python 3.12 each has one lock for all instances, so even a new model would wait for it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("specloom.") and module]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property) and "lock" in vars(member):
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_end_thread_pool, after_in_child=_repair_child)
