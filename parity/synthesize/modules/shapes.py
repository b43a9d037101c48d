"""How well the tensors that a block declares match those of a module, going by shapes alone."""

import math
from collections.abc import Sequence
from itertools import combinations

from specloom.blocks.core.parameters import Parameter
from specloom.parity.synthesize.stored_modules import Shapes

MAX_JOINED = 6  # roles in one tensor, or tensors in one role
_MAX_CHOICES = 9  # among which those are sought

# The sizes that rows may be joined across (a stack, the columns), and the number of rows.
Piece = tuple[tuple[int, ...], int]


def mismatch(parameters: Sequence[Parameter], shapes: Shapes) -> float:
    """0 if the two match. Each tensor that is left over counts 1, and less is added for sizes that one side lacks."""
    cost = 0.0
    for kind in ("weight", "bias"):
        ours = [parameter for parameter in parameters if parameter.kind == kind]
        theirs = [shape for name, shape in shapes.items() if name.endswith(".bias") == (kind == "bias")]
        ours, theirs = _without_equals(ours, theirs)
        our_pieces = [_piece(_shape(parameter)) for parameter in ours]
        their_pieces = [_piece(shape) for shape in theirs]
        _remove_joined(their_pieces, our_pieces)
        _remove_joined(our_pieces, their_pieces)
        cost += (len(their_pieces) + 0.7 * len(our_pieces)) * (1 if kind == "weight" else 0.5)
        cost += 0.2 * len(_sizes(their_pieces) ^ _sizes(our_pieces))
    return cost


def _shape(parameter: Parameter) -> tuple[int, ...]:
    return tuple(axis.size for axis in parameter.axes)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _without_equals(
    ours: Sequence[Parameter], theirs: Sequence[tuple[int, ...]]
) -> tuple[list[Parameter], list[tuple[int, ...]]]:
    """What is left once each parameter has taken a tensor of its own shape. A vector may be stored in rows."""
    free = list(theirs)
    left = []
    for parameter in ours:
        wanted = _squeezed(_shape(parameter))
        equal = [shape for shape in free if _squeezed(shape) == wanted]
        if not equal and not parameter.columns:
            equal = [shape for shape in free if math.prod(shape) == parameter.numel]
        if equal:
            free.remove(equal[0])
        else:
            left.append(parameter)
    return left, free


def _piece(shape: tuple[int, ...]) -> Piece:
    if len(shape) == 3 and shape[1] != 1:  # a stack of matrices
        return (shape[0], shape[2]), shape[1]
    return _squeezed(shape[1:]), shape[0] if shape else 1


def _remove_joined(wholes: list[Piece], parts: list[Piece]) -> None:
    """Remove each of `wholes` whose rows are those of several `parts` end to end, and those parts."""
    for whole in list(wholes):
        across, rows = whole
        choices = [part for part in parts if part[0] == across and part[1] < rows][:_MAX_CHOICES]
        sets = (each for size in range(min(MAX_JOINED, len(choices)), 1, -1) for each in combinations(choices, size))
        if found := next((each for each in sets if sum(part[1] for part in each) == rows), None):
            wholes.remove(whole)
            for part in found:
                parts.remove(part)


def _sizes(pieces: Sequence[Piece]) -> set[int]:
    return {size for across, rows in pieces for size in (*across, rows)}
