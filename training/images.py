"""A module's vision tower. It is frozen, so the engine's kernels run it."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.vision.grid import Patches
from specloom.engine.execute.heartbeat import Heartbeat
from specloom.engine.execute.placement import Placement, choose_backend
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load.towers import LazyTower
from specloom.engine.vision.encoding import Encoder
from specloom.engine.vision.pixels import patches_of
from specloom.engine.vision.placing import Piece, PlacedImages, by_prompt


class FrozenTower:
    """It is loaded at the first image, in the type and on the device that the module has then."""

    def __init__(self, tower: LazyTower) -> None:
        self._tower = tower
        self._encoder: Encoder | None = None
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenTower":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled module has no tower."""
        return type(None), ()

    def placed(
        self, inputs: Mapping[str, Any], like: Tensor, vocabulary: int, rows: Sequence[Sequence[int]]
    ) -> list[PlacedImages | None]:
        """For each sequence of a batch that a processor has prepared. `like` is a parameter of the module."""
        blueprint = self._tower.found().blueprint
        embedding = blueprint.tower.patches
        pieces = []
        for own in patches_of(inputs, embedding.options):
            embedding.check(own)
            pieces.append(Piece(0, own.height, own.width, partial(self._rows, own, like)))
        dealt = zip(rows, by_prompt(rows, pieces, blueprint), strict=True)
        return [PlacedImages(row, own, blueprint, vocabulary) if own else None for row, own in dealt]

    def _rows(self, patches: Patches, like: Tensor) -> Tensor:
        with self._lock, plain_torch(), torch.no_grad():
            if self._encoder is None:
                placement = Placement(like.dtype, like.device, choose_backend("auto", like.device))
                self._tower.load(placement)
                self._encoder = Encoder(self._tower, placement, Heartbeat())
            return self._encoder.run(patches).rows
