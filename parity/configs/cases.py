"""One example: a config, and a way of running it."""

import json
import random
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specloom.errors import RequestError

FileLayout = Literal["saved", "sharded", "in_memory"]
Side = Annotated[int, Field(ge=1, le=64)]


class Case(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    config: dict[str, Any]
    backends: Annotated[tuple[str, ...], Field(min_length=1)]
    lengths: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=16)] = (5,)
    decoded: Annotated[int, Field(ge=0)] = 0  # how many of each sequence's last tokens go in one at a time
    batch_tokens: Annotated[int, Field(ge=1)] = 512  # the most in one step
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    layout: FileLayout = "saved"
    served: bool = False  # also run a schedule of requests through the engine, each against itself alone
    images: Annotated[tuple[tuple[Side, Side], ...], Field(max_length=8)] = ()  # in the one sequence, by their cells
    ranks: Annotated[int, Field(ge=1)] = 1  # of tensor parallelism
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0  # of the weights and the tokens

    def changed(self, **changes: Any) -> "Case":
        return self.model_copy(update=changes)

    def prompts(self, vocabulary: int) -> list[list[int]]:
        draw = random.Random(self.seed)
        return [draw.choices(range(vocabulary), k=length) for length in self.lengths]

    def cuts(self, tokens: Sequence[int]) -> range:
        """The positions at which a new step starts, so that the last `decoded` tokens go in one at a time."""
        return range(max(1, len(tokens) - self.decoded), len(tokens))

    def to_json(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "Case":
        try:
            return Case.model_validate(json.loads(text))
        except (ValueError, ValidationError, RecursionError) as error:
            raise RequestError(
                f"--replay takes a case as the fuzzer prints it: {' '.join(str(error).split())}"
            ) from None
