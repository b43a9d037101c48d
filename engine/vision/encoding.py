"""Running a vision tower on one image's patches."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.blocks.vision.grid import Patches
from specloom.engine.execute.heartbeat import Heartbeat
from specloom.engine.execute.placement import Placement, out_of_memory
from specloom.engine.execute.recording import Recording
from specloom.engine.load.towers import LazyTower
from specloom.kernels.backend import Program
from specloom.kernels.batch import Batch, Bounds, Shape, Span
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Tracer, Workspace

KEPT_WORKSPACE = 2**28  # bytes. A larger one is freed after its image


class Encoded(NamedTuple):
    rows: Tensor  # [tokens, width]: the projector's, and beside them any that are added after layers
    taps: dict[Tap, Tensor]


class Encoder:
    """For one engine's step thread. It keeps the last recording, since the next piece often has the same size."""

    def __init__(self, tower: LazyTower, placement: Placement, heartbeat: Heartbeat) -> None:
        self.encoded = 0  # how many times the tower has run
        self._lazy = tower
        self._placement = placement
        self._heartbeat = heartbeat
        self._kept: dict[tuple[Shape, Container[Tap]], Recording] = {}

    def run(self, patches: Patches, taps: Container[Tap] = ()) -> Encoded:
        span, order = self._lazy.found().blueprint.tower.span(patches)
        key = Shape.of([span]), taps
        with out_of_memory(self._placement.device, f"an image of {len(span.tokens):,} patches", "a smaller image"):
            recording = self._kept.get(key) or self._recorded(span, taps)
            recording.fill([span])
            for launch in recording.launches:
                self._heartbeat.beat()
                launch()
        self.encoded += 1
        assert recording.logits is not None
        rows = recording.logits[order.to(self._placement.device)]
        return Encoded(rows, {tap: x.clone() for tap, x in recording.taps.items()})

    def _recorded(self, span: Span, taps: Container[Tap]) -> Recording:
        self._kept = {}
        placement = self._placement
        tower = self._lazy.found().blueprint.tower
        shape = Shape.of([span])
        bounds = Bounds(1, shape.tokens, {group: len(pages) for group, pages in span.pages.items()}, 1)
        batch = Batch(shape, bounds, placement.device)
        workspace = Workspace(placement.device)
        with self._lazy.lock:  # other engines trace the same blocks
            for number, (pages, group) in enumerate(tower.cache_layout.pages):
                pages.data = workspace.view(("pages", number), (bounds.pages[group], *pages.shape), placement.dtype)
            tower.forward(Tracer(batch, workspace, placement.activation_dtype), taps)  # gives each buffer its size
            tracer = Tracer(batch, workspace, placement.activation_dtype)
            rows, tapped = tower.forward(tracer, taps)
            for pages, _ in tower.cache_layout.pages:
                pages.data = torch.empty(0)
        program = Program(tracer.ops, placement.backend.using(workspace), ReferenceBackend())
        recording = Recording(batch, program.launches, rows, tapped, tracer.ops, tracer.inputs)
        if workspace.nbytes <= KEPT_WORKSPACE:
            self._kept = {(shape, taps): recording}
        return recording
