"""A model's vision tower, of which nothing is built or read until the first image comes."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specloom.engine.execute.placement import Placement, available_memory, in_units, out_of_memory
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load.filling import READERS
from specloom.errors import RequestError, ResourceError
from specloom.forking import after_fork
from specloom.registry.factory import Blueprint
from specloom.registry.towers import TowerBlueprint, build_tower, has_tower, tower_spec
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import randomize, transfer


class FoundTower(NamedTuple):
    blueprint: TowerBlueprint
    weights: Tensors | int  # or the seed of random ones
    processor: Path | Mapping[str, Any] | None  # the folder with the processor's files, or what they would say


class LazyTower:
    """Engines that share a model's weights share this too."""

    def __init__(self, find: Callable[[], FoundTower]) -> None:
        self._find = find
        self._found: FoundTower | None = None
        self.is_loaded = False
        self._renew_lock()
        after_fork(self, LazyTower._renew_lock)

    def found(self) -> FoundTower:
        with self.lock:
            self._found = self._found or self._find()
            return self._found

    @plain_torch()
    def load(self, placement: Placement) -> None:
        if self.is_loaded:
            return
        blueprint, weights, _ = self.found()
        with self.lock:
            if not self.is_loaded:
                _fill(blueprint, weights, placement)
                self.is_loaded = True

    def _renew_lock(self) -> None:
        self.lock = threading.Lock()


def declared_tower(text: Blueprint, folder: Path | None, weights: Callable[[], Tensors] | int) -> LazyTower | None:
    """That of the model's own spec, if it has one."""
    if not has_tower(text.spec, text.scope.outer):
        return None
    folder = folder and folder.absolute()

    def find() -> FoundTower:
        blueprint = build_tower(tower_spec(text.spec), text.scope.outer, text)
        if isinstance(weights, int):
            return FoundTower(blueprint, weights, folder)
        tensors = weights()
        if not blueprint.is_stored(tensors):
            raise RequestError(f"image input needs a vision tower, and {tensors.origin} has only the text model.")
        return FoundTower(blueprint, tensors, folder)

    return LazyTower(find)


def _fill(blueprint: TowerBlueprint, source: Tensors | int, placement: Placement) -> None:
    weights = blueprint.tower.weights
    plan = None if isinstance(source, int) else blueprint.plan(source)
    size = weights.nbytes(placement.dtype)
    remedies = "a 16-bit dtype, or a smaller memory for the text model"
    if size > (free := available_memory(placement.device)):
        raise ResourceError(f"the vision tower takes {in_units(size)}, but {in_units(free)} is free. Use {remedies}.")
    with out_of_memory(placement.device, f"the vision tower's {in_units(size)}", remedies):
        weights.allocate(placement.backend, placement.dtype, placement.device)
    if isinstance(source, int):
        randomize(weights.parameters, source)
    elif plan:
        transfer(plan, source, lambda count: None, READERS)
