"""The followers that a leader starts on its own machine. They live and die together."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from specloom.engine.parallel.link import Link, Lost

READY = b"ready\n"
MEETING = timedelta(seconds=30)  # they have all said that they are ready
_PARTING = 5  # seconds that a watcher may take to end
_MODULE = "specloom.engine.parallel.follower"


def local_link(folder: str, rank: int, size: int) -> Link:
    store: Any = dist.FileStore(os.path.join(folder, "store"), size)
    return Link(store, rank, size, size, MEETING)


class Processes:
    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        self.death: str | None = None  # of the first to go
        self.died = threading.Event()
        self._watchers: list[threading.Thread] = []
        self._owner = os.getpid()
        self._folder = tempfile.mkdtemp(prefix="specloom-ranks-")

    def start(self, size: int) -> Link:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(1, size):
            # A session of its own keeps the terminal's Ctrl-C from it. The two pipes tell each side of the other's end.
            command = [sys.executable, "-P", "-m", _MODULE, self._folder, str(rank), str(size), str(self._owner)]
            self.children.append(
                subprocess.Popen(
                    command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment,
                    start_new_session=True,
                )
            )  # fmt: skip
        for rank, child in enumerate(self.children, 1):
            assert child.stdout
            if not any(line.endswith(READY) for line in child.stdout):
                raise Lost(f"{_ending(rank, child)} as it started.")
        return local_link(self._folder, 0, size)

    def watch(self, then: Callable[[], None]) -> None:
        """When one ends, so do the others, and `then` is called."""

        def wait(rank: int, child: subprocess.Popen[bytes]) -> None:
            assert child.stdout
            with child.stdout:
                child.stdout.read()
            self.death = self.death or _ending(rank, child)
            self.died.set()
            self.stop()
            then()

        for entry in enumerate(self.children, 1):
            watcher = threading.Thread(target=wait, args=entry, name="specloom-rank", daemon=True)
            watcher.start()
            self._watchers.append(watcher)

    def close(self) -> None:
        """Stop them, and wait for their watchers. One that destroyed the link as Python exits would abort it."""
        self.stop()
        if threading.current_thread() not in self._watchers:
            for watcher in self._watchers:
                watcher.join(_PARTING)

    def stop(self) -> None:
        """They hold nothing that needs saving."""
        if os.getpid() != self._owner:  # a fork inherits this object, but not the processes
            return
        for child in self.children:
            child.kill()
        for child in self.children:
            child.wait()
            assert child.stdin
            child.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _ending(rank: int, child: subprocess.Popen[bytes]) -> str:
    status = child.wait()
    how = (
        f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    )
    return f"rank {rank} {how}"
