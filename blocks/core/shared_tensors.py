"""Layers that name the same stored tensors get the same handles, so the tensors are held and counted once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from specloom.blocks.core.parameters import Parameter, Place

HandleT = TypeVar("HandleT")
Names = Callable[[Place, str], Hashable]  # how a role at a place is stored; empty if the weight map does not say


@dataclass(eq=False)
class SharedTensors:
    """What the layers of one stack have declared so far."""

    names: Names
    repeated: list[Parameter] = field(default_factory=list)  # each later use of a parameter, with its own place
    _first: dict[Hashable, tuple[Any, list[Parameter]]] = field(default_factory=dict)

    def once(
        self,
        place: Place,
        roles: Sequence[str],
        form: Hashable,
        declare: Callable[[], HandleT],
        parameters: list[Parameter],
    ) -> HandleT:
        """The handle from `declare`, which adds to `parameters`, or an earlier one with the same names and `form`."""
        names = tuple(self.names(place, role) for role in roles)
        if not all(names):
            return declare()
        key = (tuple(roles), names, form)
        if key in self._first:
            self.repeated += [replace(parameter, place=place) for parameter in self._first[key][1]]
        else:
            before = len(parameters)
            self._first[key] = declare(), parameters[before:]
        handle: HandleT = self._first[key][0]
        return handle
