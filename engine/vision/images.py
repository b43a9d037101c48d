"""One engine's images: from a request's pictures, or a processor's tensors, to what its jobs are given."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from specloom.blocks.vision.grid import Patches
from specloom.engine.execute.runner import Runner
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load.towers import LazyTower
from specloom.engine.schedule.cache_manager import pages_at_once
from specloom.engine.text.prompts import PromptTooLong
from specloom.engine.vision.encoding import Encoder
from specloom.engine.vision.pictures import Picture, pictures_of
from specloom.engine.vision.pixels import patches_of
from specloom.engine.vision.placing import Piece, PlacedImages, by_prompt
from specloom.engine.vision.processor import Processor
from specloom.engine.vision.recent import Recent
from specloom.errors import RequestError
from specloom.forking import after_fork
from specloom.registry.towers import TowerBlueprint

CACHED_PATCHES = 2**28  # bytes
CACHED_ROWS = 2**28


class Shown(NamedTuple):
    """One image, as a prompt holds it."""

    text: str  # its tokens
    pieces: list[Piece]


class _Prepared(NamedTuple):
    text: str
    patches: list[Patches]
    keys: list[int]


class Images:
    """Any thread may call it. The tower itself runs on the step thread, when a step reaches an image's tokens."""

    _processor: Processor | None

    def __init__(self, tower: LazyTower, runner: Runner, ranks: int, caches: bool) -> None:
        self.encoder = Encoder(tower, runner.placement, runner.heartbeat)
        self._tower = tower
        self._placement = runner.placement
        self._bounds = runner.bounds
        self._ranks = ranks
        self._caches = caches
        self._forget()
        after_fork(self, Images._forget)

    @property
    def blueprint(self) -> TowerBlueprint:
        return self._tower.found().blueprint

    @plain_torch()
    def shown(self, given: Sequence[tuple[Any, str]], tokenizer: Any, longest: int) -> tuple[str, list[Shown]]:
        """The text that a chat template writes for an image, and then each of these, which come with their names."""
        self._check_usable()
        pictures = pictures_of(given)
        processor = self._processor_for(tokenizer)
        shown = []
        tokens = 0
        for picture in pictures:
            prepare = partial(self._prepared.get, picture.digest(), partial(self._prepare, processor, picture))
            text, patches, keys = prepare()
            tokens += sum(self.blueprint.tower.tokens(own.height, own.width) for own in patches)
            if tokens > longest:
                message = f"the images take {tokens:,} tokens or more, but the context holds {longest:,}."
                raise PromptTooLong(f"{message} Send fewer, or smaller ones.", tokens)
            # A waiting job holds only its picture. If the patches leave the cache meanwhile, they are made again.
            sources = [partial(_piece_of, prepare, index) for index in range(len(patches))]
            shown.append(Shown(text, list(map(self._piece, keys, patches, sources))))
        return processor.marker, shown

    @plain_torch()
    def placed(self, ids: Sequence[int], pieces: Sequence[Piece]) -> PlacedImages:
        """It loads the tower, if this is the first image."""
        placed = PlacedImages(ids, pieces, self.blueprint, self._bounds.vocabulary)
        longest = max(map(len, placed.uncut), default=1)
        for window, pages in self._bounds.pages.items():
            if window and pages < pages_at_once(window + longest - 1, len(ids)):
                raise PromptTooLong(
                    f"the memory budget has no room for an image of {longest:,} tokens. Raise --memory."
                )
        self._tower.load(self._placement)
        return placed

    @plain_torch()
    def placed_in(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[PlacedImages | None]:
        """For each prompt of a batch that a processor has prepared. None for one with no image."""
        self._check_usable()
        pieces = [self._piece(_key(own), own, partial(Patches._make, own)) for own in self._patches(inputs)]
        dealt = by_prompt(rows, pieces, self.blueprint)
        return [self.placed(row, own) if own else None for row, own in zip(rows, dealt, strict=True)]

    def _check_usable(self) -> None:
        self._tower.found()
        if self._ranks > 1:
            raise RequestError("image input is not implemented with tensor_parallel. Load the model in one process.")

    def _processor_for(self, tokenizer: Any) -> Processor:
        with self._lock:
            if self._processor is None:
                self._processor = Processor(self.blueprint.prompt.processor, self._tower.found().processor, tokenizer)
            return self._processor

    def _prepare(self, processor: Processor, picture: Picture) -> _Prepared:
        text, inputs = processor.prepare(picture.decoded(), picture.name)
        patches = self._patches(inputs)
        return _Prepared(text, patches, list(map(_key, patches)))

    def _patches(self, inputs: Mapping[str, Any]) -> list[Patches]:
        embedding = self.blueprint.tower.patches
        patches = patches_of(inputs, embedding.options)
        for own in patches:
            embedding.check(own)
        return patches

    def _piece(self, key: int, patches: Patches, source: Callable[[], Patches]) -> Piece:
        def encode() -> Tensor:
            return self.encoder.run(source()).rows

        rows = partial(self._rows.get, key, encode) if self._caches else encode
        return Piece(key, patches.height, patches.width, rows)

    def _forget(self) -> None:
        """Another thread may have held one of their locks when the process forked."""
        self._lock = threading.Lock()
        self._processor = None
        self._prepared = Recent[_Prepared](CACHED_PATCHES, lambda own: sum(p.values.nbytes for p in own.patches))
        self._rows = Recent[Tensor](CACHED_ROWS, lambda rows: rows.nbytes)


def _piece_of(prepare: Callable[[], _Prepared], index: int) -> Patches:
    return prepare().patches[index]


def _key(patches: Patches) -> int:
    digest = hashlib.sha256(f"{patches.height} {patches.width} ".encode())
    digest.update(patches.values.contiguous().numpy().data)
    return -1 - int.from_bytes(digest.digest())
