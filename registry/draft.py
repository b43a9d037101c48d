"""Building the draft stack that a spec declares."""

from dataclasses import dataclass

from specloom.blocks.draft import DraftDecoder
from specloom.registry.factory import Blueprint
from specloom.weights.plan import Plan
from specloom.weights.tensors import Tensors


@dataclass(eq=False)
class Draft:
    decoder: DraftDecoder

    def plan(self, tensors: Tensors) -> Plan | None:
        return None


def build_draft(main: Blueprint) -> Draft | None:
    return None
