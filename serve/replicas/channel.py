"""Many requests at once over the one socket between the front and a local replica.

A frame is two lengths, a JSON object and a body. The object has the request's `number` and one of these `kind`s:

    from the front:    request (route, post), sent, cancel
    from the replica:  taken, part (status, headers, more), failed

The front says "sent" when it has passed a part on to its client. A replica waits for that before it writes the next.
"""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing, suppress
from itertools import count
from typing import Any

from specloom.serve.replicas.links import ReplicaUnavailable, ResponsePart
from specloom.serve.replicas.replica import Replica

_LENGTHS = struct.Struct("!QQ")

Frame = tuple[dict[str, Any], bytes]


class Caller:
    """The front's end. It outlasts the replica's process: `receive` is called again with its successor's socket."""

    def __init__(self) -> None:
        self._writer: asyncio.StreamWriter | None = None
        self._replies: dict[int, asyncio.Queue[Frame]] = {}  # by the number of an open request
        self._numbers = count()

    async def receive(self, connection: socket.socket) -> None:
        """Hands each reply to its request, until the replica's end closes. Requests that are still open then fail."""
        reader, self._writer = await asyncio.open_connection(sock=connection)
        try:
            async for fields, body in _frames(reader):
                if fields["number"] in self._replies:
                    self._replies[fields["number"]].put_nowait((fields, body))
        finally:
            self._writer.close()
            self._writer = None
            for replies in self._replies.values():
                replies.put_nowait(({"kind": "failed"}, b""))

    async def answer(self, route: str, body: bytes | None) -> AsyncGenerator[ResponsePart | None, None]:
        """See `ReplicaHandle.answer`."""
        writer = self._writer
        if writer is None:
            raise ReplicaUnavailable
        number = next(self._numbers)
        replies = self._replies[number] = asyncio.Queue()
        more = True
        try:
            _write(writer, number, "request", body or b"", route=route, post=body is not None)
            while more:
                fields, content = await replies.get()
                if fields["kind"] == "failed":
                    raise ReplicaUnavailable
                if fields["kind"] == "taken":
                    yield None
                else:
                    more = fields["more"]
                    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields["headers"]]
                    yield ResponsePart(fields["status"], headers, content, more)
                    if more:
                        _write(writer, number, "sent")
        finally:
            del self._replies[number]
            if more:
                _write(writer, number, "cancel")


async def answer_requests(replica: Replica, connection: socket.socket) -> None:
    """The replica's end. It returns when the front's end closes."""
    reader, writer = await asyncio.open_connection(sock=connection)
    tasks: dict[int, asyncio.Task[None]] = {}  # by the number of an open request
    sent: dict[int, asyncio.Event] = {}  # likewise

    async def reply(number: int, route: str, body: bytes | None) -> None:
        # Whatever goes wrong, the front learns it from the "failed" frame. The app logs the cause.
        with suppress(Exception):
            async with aclosing(replica.answer(route, body)) as parts:
                async for part in parts:
                    _write_part(writer, number, part)
                    if part is None:
                        continue
                    if not part.more:
                        return
                    await sent[number].wait()
                    sent[number].clear()
        _write(writer, number, "failed")

    def begin(number: int, route: str, body: bytes | None) -> None:
        sent[number] = asyncio.Event()
        tasks[number] = asyncio.create_task(reply(number, route, body))
        tasks[number].add_done_callback(lambda _: forget(number))

    def forget(number: int) -> None:
        del tasks[number]
        del sent[number]

    with closing(writer):
        async for fields, body in _frames(reader):
            number = fields["number"]
            if fields["kind"] == "request":
                begin(number, fields["route"], body if fields["post"] else None)
            elif number in tasks and fields["kind"] == "sent":
                sent[number].set()
            elif number in tasks:
                tasks[number].cancel()


def _write_part(writer: asyncio.StreamWriter, number: int, part: ResponsePart | None) -> None:
    if part is None:
        _write(writer, number, "taken")
    else:
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in part.headers]
        _write(writer, number, "part", part.body, status=part.status, headers=headers, more=part.more)


def _write(writer: asyncio.StreamWriter, number: int, kind: str, body: bytes = b"", **fields: Any) -> None:
    """It does not wait for the other end. The server's limits on bodies and on the queue bound what is buffered."""
    if not writer.is_closing():
        head = json.dumps({"number": number, "kind": kind, **fields}).encode()
        writer.write(_LENGTHS.pack(len(head), len(body)) + head + body)


async def _frames(reader: asyncio.StreamReader) -> AsyncIterator[Frame]:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head_length, body_length = _LENGTHS.unpack(await reader.readexactly(_LENGTHS.size))
            fields = json.loads(await reader.readexactly(head_length))
            yield fields, await reader.readexactly(body_length)
