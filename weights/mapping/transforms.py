"""The changes that a converter makes to a tensor, as a weight map declares them: made, and undone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from pydantic import ValidationError
from torch import Tensor

from specloom.blocks.core.options import Count, Flag, Offset, Options
from specloom.blocks.core.parameters import Parameter
from specloom.errors import CheckpointError, SpecError

CHANGE_KEYS = ("permuted", "stored_as")  # of a group of names; each maps roles, as `a | b`, to a change

StoredForm = Literal["one_plus", "exp", "negative_exp"]


class Permutation(Options):
    """How a file reorders the rows of a tensor."""

    swap: tuple[Count, Count]
    """`[a, b]`: in every run of a * b units, unit `i * b + j` is stored at `j * a + i`."""
    unit: Count = 1
    """Rows in a unit."""
    after: Offset = 0
    """Rows at the start that keep their places."""
    every: Count | None = None
    """Rows from the start of one run to that of the next, where some rows after each run keep their places."""
    backwards: Flag = False
    """The rows of each run are reversed before that."""
    columns: Flag = False
    """It reorders the columns instead."""

    @property
    def run(self) -> int:
        return max(self.every or 0, self._moved)

    @property
    def _moved(self) -> int:
        return self.swap[0] * self.swap[1] * self.unit

    def places(self, size: int) -> Tensor:
        """Where each row or column is stored."""
        moved, still = torch.arange(self.after, size).view(-1, self.run).tensor_split([self._moved], dim=1)
        moved = moved.unflatten(1, (self.swap[1], self.swap[0], self.unit)).transpose(1, 2).flatten(1)
        if self.backwards:
            moved = moved.flip(1)
        return torch.cat([torch.arange(self.after), torch.cat([moved, still], dim=1).flatten()])


@dataclass(frozen=True)
class Change:
    rows: Permutation | None = None
    columns: Permutation | None = None
    form: StoredForm | float | None = None  # a number is a factor

    def apply(self, values: Tensor) -> Tensor:
        """Make the change in whole rows, which keep their order."""
        if self.columns:
            values = values[:, self.columns.places(values.shape[1]).argsort()]
        if self.form == "one_plus":
            return values.float() + 1
        if self.form == "exp":
            return values.float().exp()
        if self.form == "negative_exp":
            return values.float().exp().neg()
        return values.float() * self.form if isinstance(self.form, float) else values

    def restore(self, values: Tensor, tensor: str) -> Tensor:
        """Undo the change in decoded rows: put their columns in order, and give them the model's values."""
        if self.columns:
            values = values[:, self.columns.places(values.shape[1])]
        if self.form == "negative_exp" and not (values <= 0).all():
            raise CheckpointError(
                f"{tensor} must hold -exp(x), but has values that are not negative. Convert it again."
            )
        if self.form == "exp" and not (values >= 0).all():
            raise CheckpointError(f"{tensor} must hold exp(x), but has negative values. Convert it again.")
        if self.form == "one_plus":
            return values.float() - 1
        if self.form in ("exp", "negative_exp"):
            return values.float().abs().log()
        return values.float() / self.form if isinstance(self.form, float) else values


UNCHANGED = Change()


def change_of(parameter: Parameter, group: Mapping[str, Any], where: object) -> Change:
    """The change that a group of names declares for a parameter. A bias moves and scales with its weight."""
    node = _entry(group.get("permuted"), parameter.role)
    form = _entry(group.get("stored_as"), parameter.role)
    if node is None and form is None:
        return UNCHANGED
    try:
        order = None if node is None else Permutation.model_validate(node)
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        raise SpecError(f"{where}: permuted: {fault['loc'][0]} cannot be {fault['input']!r:.40}.") from None
    is_weight = parameter.kind == "weight"
    if isinstance(form, int | float):
        form = None if form == 1 else float(form)
    elif form not in (*get_args(StoredForm), None):
        raise SpecError(f"{where}: stored_as: {parameter.role} cannot be stored as {form!r:.40}.")
    elif not is_weight:
        form = None
    if order is None or (1 in order.swap and not order.backwards) or (order.columns and not is_weight):
        return Change(form=form)
    axis = parameter.columns if order.columns else parameter.rows
    size = axis.size if axis else 0
    if size <= order.after or (size - order.after) % order.run:
        raise SpecError(
            f"{where}: permuted: {parameter.role} has {size:,} entries, which are not runs of {order.run:,}."
        )
    return Change(columns=order, form=form) if order.columns else Change(rows=order, form=form)


def _entry(entries: Mapping[str, Any] | None, role: str) -> Any:
    for roles, value in (entries or {}).items():
        if role in map(str.strip, roles.split("|")):
            return value
    return None
