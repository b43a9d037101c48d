"""Replicas as processes of this machine. They open no port: each has a socket pair to the front."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI

from specloom.errors import ResourceError
from specloom.serve.replicas.channel import Caller
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.links import ReplicaUnavailable, get
from specloom.serve.replicas.replica import HEALTH_PERIOD, HEALTH_TIMEOUT, replica_settings
from specloom.serve.replicas.reservations import gpus_of, share_of, this_machine
from specloom.serve.running import cleaning_up, raise_open_file_limit
from specloom.serve.settings import KEY_VARIABLE, ServerSettings

_WORKER = "specloom.serve.replicas.worker"
_FAILED_CHECKS = 3  # in a row, after which a replica is replaced. Ray Serve has the same rule
_FIRST_RETRY = 1  # seconds before a successor that did not load is tried again. It doubles each time
_LONGEST_RETRY = 60
_EXIT_GRACE = 5  # seconds to wait for a process that is ending by itself

_log = logging.getLogger("specloom.serve")


@contextmanager
def local_app(
    source: str, loading: Mapping[str, Any], settings: ServerSettings, count: int, cpus: int | None = None
) -> Iterator[FastAPI]:
    """The front's app, once every replica has loaded. However the block is left, the replicas end."""
    machine = this_machine(loading)
    share = share_of([machine], machine, count, loading, cpus)
    plain_settings = asdict(replica_settings(settings))
    del plain_settings["origins"], plain_settings["hosts"]  # they are empty, and JSON has no sets
    task = {"source": source, "loading": dict(loading), "settings": plain_settings, "share": share, "machine": machine}
    raise_open_file_limit()
    with cleaning_up() as started:
        replicas = []
        for index in range(count):
            replica = LocalReplica(index, task, _environment(gpus_of(index, share, int(machine["GPU"]))))
            started.callback(replica.stop)
            replica.start()
            replicas.append(replica)
        asyncio.run(_wait_for_all(replicas))
        yield front_app([replica.handle for replica in replicas], settings, [replica.supervise for replica in replicas])


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    """`gpus` count among those that this process can see."""
    variables = dict(os.environ)
    variables.pop(KEY_VARIABLE, None)
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables


async def _wait_for_all(replicas: Sequence["LocalReplica"]) -> None:
    """The first to fail is reported at once."""
    await asyncio.gather(*(replica.wait_until_loaded() for replica in replicas))


class LocalReplica:
    """One replica's process, and each successor in turn."""

    def __init__(self, index: int, task: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self.handle = Caller()
        self._index = index
        self._task = task
        self._environment = environment
        self._held = ExitStack()  # what `stop` must release

    def start(self) -> None:
        try:
            self._connection, theirs = socket.socketpair()
            self._held.enter_context(self._connection)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", _WORKER, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    env=self._environment,
                    start_new_session=True,  # a terminal's Ctrl-C must reach only the front, which then drains
                )
        except OSError as error:
            raise ResourceError(f"cannot start replica {self._index}: {error.strerror}. Use fewer replicas.") from None
        self._connection.setblocking(False)
        printer = threading.Thread(target=self._print_output, args=[self._process], daemon=True)
        printer.start()
        self._held.callback(_end, self._process, printer)
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `wait_until_loaded` reports its death
            self._process.stdin.write(json.dumps(self._task).encode() + b"\n")
            self._process.stdin.flush()

    async def wait_until_loaded(self) -> None:
        line = b""
        while not line.endswith(b"\n"):
            received = await asyncio.get_running_loop().sock_recv(self._connection, 2**16)
            if not received:
                raise ResourceError(f"a replica did not start. Replica {self._index} {await self._cause_of_death()}.")
            line += received
        error = json.loads(line)
        if error is not None:
            raise ResourceError(error)

    def stop(self) -> None:
        self._held.close()

    async def supervise(self) -> None:
        """Carries the front's requests, and replaces the process whenever it dies or fails its health checks."""
        while True:
            checking = asyncio.create_task(self._kill_when_unhealthy())
            try:
                await self.handle.receive(self._connection)
            finally:
                checking.cancel()
            _log.warning("Replica %d %s. Starting another.", self._index, await self._cause_of_death())
            await self._replace()

    async def _kill_when_unhealthy(self) -> None:
        failures = 0
        while failures < _FAILED_CHECKS:
            await asyncio.sleep(HEALTH_PERIOD)
            try:
                async with asyncio.timeout(HEALTH_TIMEOUT):
                    await get(self.handle, "/health")
            except (ReplicaUnavailable, TimeoutError):
                failures += 1
            else:
                failures = 0
        _log.warning("Replica %d has failed %d health checks in a row.", self._index, failures)
        self._process.kill()

    async def _replace(self) -> None:
        pause = _FIRST_RETRY
        while True:
            await asyncio.to_thread(self.stop)
            try:
                self.start()
                return await self.wait_until_loaded()
            except ResourceError as error:
                _log.warning("Replica %d did not load, and is tried again in %g seconds: %s", self._index, pause, error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY)

    async def _cause_of_death(self) -> str:
        """For a process whose socket has closed. It may still be printing a traceback."""
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_GRACE)
        status = self._process.returncode
        if status is None:
            return "has stopped answering"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def _print_output(self, process: subprocess.Popen[bytes]) -> None:
        """Each line names its replica. The pipe also keeps several progress bars off one terminal."""
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                with suppress(OSError):  # the replica would block if nobody read on
                    sys.stderr.write(f"(replica {self._index}) {line.decode(errors='replace')}")


def _end(process: subprocess.Popen[bytes], printer: threading.Thread) -> None:
    """A replica holds nothing that needs saving. Its ranks end by themselves, and its output ends when they have."""
    process.kill()
    process.wait()
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
    printer.join(_EXIT_GRACE)
