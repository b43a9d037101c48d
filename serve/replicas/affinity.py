"""Which replica gets a request: the one that had its conversation's last turn, unless that one is far busier."""

import hashlib
import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from itertools import count, islice
from typing import Any

REMEMBERED = 2**14  # prompts
SLACK = 4  # requests. A conversation moves if its replica has over 1.5 times the idlest one's requests, plus this
_BLOCK = 256  # bytes
_SEARCHED = 32  # of the blocks in which some earlier prompt ends, only the last so many are searched


class PromptKey:
    """A request's prompt as bytes, written so that a later turn begins with the bytes of an earlier one."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self.data = _as_text(request).encode()
        self.digests = [b""]  # for each block, the hash of all that comes before it
        running = hashlib.blake2b(digest_size=16)
        for end in range(_BLOCK, len(self.data) + 1, _BLOCK):
            running.update(self.data[end - _BLOCK : end])
            self.digests.append(running.digest())

    def block(self, index: int) -> bytes:
        return self.data[index * _BLOCK : (index + 1) * _BLOCK]


def _as_text(request: Mapping[str, Any]) -> str:
    """It takes any JSON: what is wrong with a request is for the replica to say."""
    # A list ends with a comma in place of its bracket, so that it is a prefix of any longer list.
    messages = request.get("messages")
    if isinstance(messages, list):
        return json.dumps([request.get("tools"), *messages], sort_keys=True)[:-1] + ","
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else json.dumps(prompt)[:-1] + ","


class Affinity:
    """Only a whole earlier prompt counts as a match, so conversations that share a system prompt are spread out."""

    def __init__(self, remembered: int = REMEMBERED) -> None:
        self._remembered = remembered
        # A prompt is remembered by its last block: that block's digest, and its bytes.
        self._replica_of: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()
        self._ends: Counter[bytes] = Counter()  # how many remembered prompts have each digest
        self._last_assigned: dict[int, int] = {}  # when each replica was last given a new conversation
        self._clock = count(1)

    def choose(self, prompt: PromptKey, loads: Mapping[int, int]) -> int:
        """`loads` has the number of open requests of each replica that could take this one."""
        chosen = self._last_replica(prompt)
        if chosen is None or chosen not in loads or loads[chosen] > 1.5 * min(loads.values()) + SLACK:
            chosen = min(loads, key=lambda replica: (loads[replica], self._last_assigned.get(replica, 0)))
            self._last_assigned[chosen] = next(self._clock)
        self._remember((prompt.digests[-1], prompt.block(len(prompt.digests) - 1)), chosen)
        return chosen

    def _last_replica(self, prompt: PromptKey) -> int | None:
        """The replica that had the longest earlier prompt with which this one begins."""
        indices = (index for index in reversed(range(len(prompt.digests))) if prompt.digests[index] in self._ends)
        for index in islice(indices, _SEARCHED):
            block = prompt.block(index)
            shortest = 0 if index else 1  # an empty prompt would match every other
            for length in reversed(range(shortest, len(block) + 1)):
                replica = self._replica_of.get((prompt.digests[index], block[:length]))
                if replica is not None:
                    return replica
        return None

    def _remember(self, key: tuple[bytes, bytes], replica: int) -> None:
        if self._replica_of.pop(key, None) is None:
            self._ends[key[0]] += 1
        self._replica_of[key] = replica
        if len(self._replica_of) > self._remembered:
            (digest, _), _ = self._replica_of.popitem(last=False)
            self._ends[digest] -= 1
            if not self._ends[digest]:
                del self._ends[digest]
