"""Which replica gets a request: the one that had its conversation's last turn, unless that one is far busier."""

import hashlib
import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from itertools import count, islice
from typing import Any

REMEMBERED = 2**14  # prompts
SLACK = 4  # requests by which a replica may be busier than the idlest, beyond half as many again, and keep its own
_BLOCK = 256  # bytes
_SEARCHED = 32  # blocks in which earlier prompts end, from the last


class Trail:
    """A request's prompt, spelt so that a later turn begins with the bytes of an earlier one."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self.data = _spelt(request).encode()
        self.digests = [b""]  # of all that comes before each block
        running = hashlib.blake2b(digest_size=16)
        for end in range(_BLOCK, len(self.data) + 1, _BLOCK):
            running.update(self.data[end - _BLOCK : end])
            self.digests.append(running.digest())

    def block(self, index: int) -> bytes:
        return self.data[index * _BLOCK : (index + 1) * _BLOCK]


def _spelt(request: Mapping[str, Any]) -> str:
    """It takes any JSON: what is wrong with a request is for the replica to say."""
    if isinstance(messages := request.get("messages"), list):
        return json.dumps([request.get("tools"), *messages], sort_keys=True)[:-1] + ","
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else json.dumps(prompt)[:-1] + ","


class Affinity:
    """Only a whole earlier prompt draws a request, so a system prompt that many conversations share draws none."""

    def __init__(self, remembered: int = REMEMBERED) -> None:
        self._remembered = remembered
        self._holders: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()  # by the last block's digest and bytes
        self._ends: Counter[bytes] = Counter()  # those digests
        self._begun: dict[int, int] = {}  # when each replica was last given a new conversation
        self._clock = count(1)

    def choose(self, trail: Trail, loads: Mapping[int, int]) -> int:
        """`loads` has the requests in hand of each replica that could take this one."""
        chosen = self._holder(trail)
        if chosen is None or chosen not in loads or loads[chosen] > 1.5 * min(loads.values()) + SLACK:
            chosen = min(loads, key=lambda replica: (loads[replica], self._begun.get(replica, 0)))
            self._begun[chosen] = next(self._clock)
        self._remember((trail.digests[-1], trail.block(len(trail.digests) - 1)), chosen)
        return chosen

    def _holder(self, trail: Trail) -> int | None:
        """That of the longest earlier prompt with which this one begins."""
        indices = (index for index in reversed(range(len(trail.digests))) if trail.digests[index] in self._ends)
        for index in islice(indices, _SEARCHED):
            block = trail.block(index)
            for length in range(len(block), -1 if index else 0, -1):  # an empty prompt begins all, and is none's turn
                if (holder := self._holders.get((trail.digests[index], block[:length]))) is not None:
                    return holder
        return None

    def _remember(self, key: tuple[bytes, bytes], replica: int) -> None:
        if self._holders.pop(key, None) is None:
            self._ends[key[0]] += 1
        self._holders[key] = replica
        if len(self._holders) > self._remembered:
            (digest, _), _ = self._holders.popitem(last=False)
            self._ends[digest] -= 1
            if not self._ends[digest]:
                del self._ends[digest]
