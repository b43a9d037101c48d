"""The program that a local replica runs.

Its argument is the descriptor of its socket to the front, and the first line of its input says what to load. It writes
one line of JSON to the socket: null once it has loaded, or else the error's message. Then it answers requests.
"""

import asyncio
import json
import os
import socket
import sys
import threading
from typing import Any

from specloom.errors import SpecloomError
from specloom.serve.replicas.channel import answer_requests
from specloom.serve.replicas.replica import loaded_replica
from specloom.serve.replicas.reservations import Reservation, keep_within
from specloom.serve.settings import ServerSettings


def _exit_with_front() -> None:
    """The system closes the front's end of our input however the front ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


async def _run(task: dict[str, Any], connection: socket.socket) -> None:
    def report(error: str | None) -> None:
        connection.sendall(json.dumps(error).encode() + b"\n")

    try:
        loading = keep_within(Reservation(*task["share"]), task["machine"], task["loading"])
        async with loaded_replica(task["source"], loading, ServerSettings(**task["settings"])) as replica:
            report(None)
            await answer_requests(replica, connection)
    except SpecloomError as error:
        report(str(error))


def _main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # a child that held it would hide this process's death from the front
    task = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_front, daemon=True).start()
    asyncio.run(_run(task, connection))


if __name__ == "__main__":
    _main()
