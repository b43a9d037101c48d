"""The leader's hold on its followers: those that it started, or those that torchrun did."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from specloom.engine.parallel.follower import Follower
from specloom.engine.parallel.link import Link, Lost
from specloom.engine.parallel.processes import Processes
from specloom.errors import RequestError, ResourceError
from specloom.forking import after_fork

_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_kept: list[dict[int, "Followers"]] = []  # by size, for each `keeping_followers` in force


class Followers:
    """The ranks after the first. Several models may share them. Those that it started end when it is collected."""

    def __init__(self, link: Link, processes: Processes | None = None) -> None:
        self.link = link
        self.processes = processes
        self.released: deque[int] = deque()  # engines that have been collected, for the followers to drop too
        self._lock = threading.Lock()
        self._fault = ""
        after_fork(self, Followers._leave_to_parent)

    @staticmethod
    def start(size: int) -> "Followers":
        processes = Processes()
        try:
            followers = Followers(processes.start(size), processes)
        except BaseException:
            processes.stop()
            raise
        weakref.finalize(followers, _close, processes, followers.link)
        processes.watch(followers.link.abort)
        return followers

    @property
    def failure(self) -> str | None:
        cause = self._fault or (self.processes and self.processes.death)
        return f"the model has stopped, since {cause}. Load it again." if cause else None

    @contextmanager
    def ordering(self, **order: Any) -> Iterator[None]:
        """The leader does its own part within. If it stops halfway, the ranks are out of step for good."""
        with self._lock:
            if self.failure:
                raise ResourceError(self.failure)
            try:
                self.link.tell(order | {"released": [self.released.popleft() for _ in range(len(self.released))]})
                yield
            except Lost as lost:
                if not (self.processes and self.processes.died.wait(2)):  # which says more
                    self._give_up(str(lost))
            except BaseException as error:
                self._give_up(f"rank 0 failed with {error!r:.300}")
                raise
        if self.failure:
            raise ResourceError(self.failure)

    def dismiss(self) -> None:
        with suppress(ResourceError), self.ordering(do="leave"):
            self._fault = "its ranks have left"
        self.link.close()

    def _leave_to_parent(self) -> None:
        """A forked child must not use the link, nor destroy it: its sockets and its store are the parent's too."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # so it outlives even the interpreter's shutdown
        self._lock = threading.Lock()
        self._fault = "this process is a fork, and the tensor_parallel ranks serve only its parent"

    def _give_up(self, cause: str) -> None:
        self._fault = cause
        self.link.abort()
        if self.processes:
            self.processes.stop()


def _close(processes: Processes, link: Link) -> None:
    """When the followers are collected, or at exit, where the step thread still holds them."""
    processes.close()
    link.close()


def launched_size() -> int:
    """How many ranks torchrun, or a launcher that sets the same variables, has started."""
    if not all(os.environ.get(name) for name in _LAUNCHER):
        return 1
    return int(os.environ["WORLD_SIZE"]) if os.environ["WORLD_SIZE"].isdecimal() else 1


def join(size: int) -> Followers | None:
    """Under torchrun, its ranks. On all but the first this never returns: the process follows, and then exits."""
    if size == 1 or launched_size() == 1:
        return None
    if size != launched_size():
        raise RequestError(f"tensor_parallel is {size}, but torchrun started {launched_size()} ranks. Make them equal.")
    return _launched_followers()


def followers_for(size: int, device: torch.device) -> Followers:
    if not dist.is_available() or (device.type == "cuda" and not dist.is_nccl_available()):
        raise ResourceError(f"this build of torch cannot join processes on {device.type}. Leave tensor_parallel out.")
    if followers := join(size):
        return followers
    if device.type == "cuda" and device.index + size > torch.cuda.device_count():
        raise ResourceError(
            f"tensor_parallel is {size}, which takes {size} GPUs from {device} on, but torch finds "
            f"{torch.cuda.device_count()}. Lower it, or use torchrun across machines."
        )
    kept = _kept[0] if _kept else {}
    if size not in kept or kept[size].failure:
        kept[size] = Followers.start(size)
    return kept[size]


@contextmanager
def keeping_followers() -> Iterator[None]:
    """Within it, a model takes the followers of those before it, since starting one takes seconds."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


@cache
def _launched_followers() -> Followers:
    try:
        store, rank, size = next(dist.rendezvous("env://"))
    except (RuntimeError, ValueError) as error:
        raise ResourceError(f"the ranks that torchrun started could not meet: {error}") from error
    store = dist.PrefixStore(f"specloom/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    link = Link(store, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if rank:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader decides what an interrupt ends
        Follower(link, int(os.environ.get("LOCAL_RANK", 0))).follow()
        sys.exit(0)
    followers = Followers(link)
    owner = os.getpid()
    atexit.register(lambda: followers.dismiss() if os.getpid() == owner else None)
    return followers
