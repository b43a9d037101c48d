"""What an expert cache has done."""

from dataclasses import astuple, dataclass
from operator import sub


@dataclass(frozen=True)
class ExpertStats:
    """Counted since the load. An expert counts once for each step that needs it, however many tokens do."""

    hits: int = 0
    misses: int = 0
    foreseen: int = 0  # misses that prefetching had guessed
    host_hits: int = 0  # misses that a GPU found in host memory
    bytes_read: int = 0  # from the files, be they on the disk or in the system's page cache

    def __sub__(self, earlier: "ExpertStats") -> "ExpertStats":
        return ExpertStats(*map(sub, astuple(self), astuple(earlier)))

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def describe(self, tokens: int) -> str:
        return f"expert cache: {self.hit_rate:.0%} hits, {self.bytes_read / max(1, tokens) / 1e6:,.1f} MB read a token"
