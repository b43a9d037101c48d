"""Counting who holds each page or slot."""

from specloom.kernels.batch import NONE


class Pool:
    """Numbers below a limit, which sequences use and the prefix cache keeps.

    Those given back go out first, so memory is touched only as it is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._fresh = 0
        self._returned: list[int] = []
        self._users: dict[int, int] = {}
        self._keepers: dict[int, int] = {}

    @property
    def free(self) -> int:
        return self.size - self._fresh + len(self._returned)

    @property
    def available(self) -> int:
        """Those that are free, and those that eviction would free."""
        return self.size - len(self._users)

    def in_use(self, number: int) -> bool:
        return number in self._users

    def take(self) -> int:
        if not self._returned:
            assert self._fresh < self.size
            self._returned.append(self._fresh)
            self._fresh += 1
        number = self._returned.pop()
        self.use(number)
        return number

    def use(self, number: int) -> None:
        self._count(self._users, number, 1)

    def release(self, number: int) -> None:
        self._count(self._users, number, -1)

    def keep(self, number: int) -> None:
        self._count(self._keepers, number, 1)

    def forget(self, number: int) -> None:
        self._count(self._keepers, number, -1)

    def _count(self, holders: dict[int, int], number: int, change: int) -> None:
        if number == NONE:
            return
        holders[number] = holders.get(number, 0) + change
        if not holders[number]:
            del holders[number]
            if number not in self._users and number not in self._keepers:
                self._returned.append(number)
