"""What joins the ranks: groups of torch.distributed that are their own, and leave its default one to the user."""

import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specloom.errors import ResourceError

PACKET = 4096  # bytes: most orders fit in one
MEETING = timedelta(minutes=10)  # for every rank to arrive
# A model may be idle for any time. A rank that dies closes its sockets, which ends every wait at once.
FOREVER = timedelta(days=3650)


class Lost(ResourceError):
    """Another rank has gone."""


class ProcessGroup:
    """Collectives on one kind of device. On a GPU they are queued in order with the current stream."""

    def __init__(self, backend: Any, rank: int) -> None:
        self.backend = backend
        self._rank = rank
        self._latest_broadcast: Any = None
        self._summing = dist.AllreduceOptions()
        self._gathering = dist.GatherOptions()
        self._spreading = dist.BroadcastOptions()
        self._summing.timeout = self._gathering.timeout = self._spreading.timeout = FOREVER

    def close(self) -> None:
        """Dropping the backend waits for its threads to end."""
        self._latest_broadcast = None
        self.backend = None

    def all_reduce(self, x: Tensor) -> None:
        self._do(self.backend.allreduce, [x], self._summing)

    def gather(self, own: Tensor, every: Tensor) -> None:
        self._do(self.backend.gather, [] if self._rank else [list(every)], [own], self._gathering)

    def broadcast(self, x: Tensor) -> None:
        # Every rank's last act is a broadcast. If gloo's own thread were the last to hold it, that thread would need
        # the GIL to free the tensor, and asking for the GIL while Python exits aborts the process.
        self._latest_broadcast = self._do(self.backend.broadcast, [x], self._spreading)

    def _do(self, collective: Callable[..., Any], *arguments: Any) -> Any:
        """Returns torch's handle on the collective, once it has finished."""
        try:
            work = collective(*arguments)
            work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Lost(f"contact with a rank was lost: {str(error).splitlines()[0]:.200}") from error
        return work


class Link:
    """Orders and answers are JSON, and go over gloo whatever the device."""

    def __init__(self, store: Any, rank: int, size: int, neighbours: int, meeting: timedelta = MEETING) -> None:
        """`neighbours` counts the ranks on this machine. If that is all of them, they stay on loopback."""
        self.rank = rank
        self.size = size
        self.neighbours = neighbours
        self._store = store
        self._owner = os.getpid()
        gloo: Any = dist.ProcessGroupGloo
        place = dist.PrefixStore("gloo", store)
        try:
            if neighbours == size:
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname="127.0.0.1")]
                options._timeout = meeting
                self.host = ProcessGroup(gloo(place, rank, size, options), rank)
            else:
                self.host = ProcessGroup(gloo(place, rank, size, meeting), rank)
        except RuntimeError as error:
            raise Lost(f"the ranks could not reach each other: {str(error).splitlines()[0]:.200}") from error
        self._gpus: ProcessGroup | None = None

    def group(self, device: torch.device) -> ProcessGroup:
        if device.type != "cuda":
            return self.host
        if self._gpus is None:
            nccl: Any = dist.ProcessGroupNCCL
            options = nccl.Options()
            options._timeout = FOREVER  # when it runs out, torch ends the whole process
            # NCCL has one interface for a whole process, so the user's own groups leave us no choice.
            if self.neighbours == self.size and not dist.is_initialized():
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._gpus = ProcessGroup(
                nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, options), self.rank
            )
        return self._gpus

    def abort(self) -> None:
        """NCCL would wait for a dead rank for ever. Any thread may call this."""
        if self._gpus:
            self._gpus.backend.abort()

    def close(self) -> None:
        """Ends gloo's threads, which must not run on while Python exits. A forked child has none to end."""
        if os.getpid() == self._owner:
            self.host.close()
            self._store = None

    def tell(self, order: dict[str, Any]) -> None:
        data = _framed(order)
        for part in filter(None, (data[:PACKET], data[PACKET:])):
            self.host.broadcast(torch.frombuffer(part, dtype=torch.uint8))

    def listen(self) -> Any:
        data = self._receive(PACKET)
        if (rest := 8 + int.from_bytes(data[:8], "little") - PACKET) > 0:
            data += self._receive(rest)
        return _unframed(data)

    def answers(self, own: Any = None) -> list[Any]:
        """Every rank gives one, within a packet, and the first gets them all."""
        every = torch.empty(self.size, PACKET, dtype=torch.uint8, device="cpu")
        self.host.gather(torch.frombuffer(_framed(own), dtype=torch.uint8), every)
        return [] if self.rank else [_unframed(row.numpy().tobytes()) for row in every]

    def _receive(self, size: int) -> bytes:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.host.broadcast(data)
        return data.numpy().tobytes()


def _framed(message: Any) -> bytearray:
    text = json.dumps(message, separators=(",", ":"), default=str).encode()
    return bytearray(len(text).to_bytes(8, "little") + text).ljust(PACKET)


def _unframed(data: bytes) -> Any:
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
