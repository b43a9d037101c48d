"""Dividing a list of operations into the groups that are launched together.

A fused kernel has no barrier between its programs. So operations fuse only where each element that one of them
writes is touched by the others through the same row of the same view, or not at all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, takewhile
from typing import Any

from specloom.kernels import ops
from specloom.kernels.triton import (
    attention,
    compressed,
    convolution,
    delta_rule,
    experts,
    heads,
    linear,
    mixers,
    ngram,
    norm,
    pointwise,
    recurrent,
    routing,
    sampling,
    sparse,
    streams,
)
from specloom.kernels.triton.aliasing import apart, same
from specloom.kernels.triton.calls import Calls, Target

KERNELS = compressed.KERNELS | mixers.KERNELS | ngram.KERNELS | sampling.KERNELS | sparse.KERNELS | streams.KERNELS
PLANNERS: ops.Table[Calls] = {
    **{kind: kernel.plan for kind, kernel in KERNELS.items()},
    ops.Activate: pointwise.activate,
    ops.Add: pointwise.add,
    ops.Angles: heads.angles,
    ops.Attend: attention.attend,
    ops.AttendRounded: attention.attend,
    ops.Convolve: convolution.convolve,
    ops.DeltaRule: delta_rule.delta_rule,
    ops.Embed: pointwise.embed,
    ops.Experts: experts.experts,
    ops.Gather: pointwise.gather,
    ops.Limit: pointwise.limit,
    ops.Linear: linear.linear,
    ops.Norm: norm.norm,
    ops.Reorder: pointwise.reorder,
    ops.Rotate: heads.rotate,
    ops.Route: routing.route,
    ops.Scan: recurrent.scan,
    ops.WritePages: heads.write_pages,
}
_LONGEST = 6  # operations in a group
_STAGES = ([ops.Norm], [ops.Rotate], [ops.Norm, ops.Rotate])


@dataclass(frozen=True)
class Group:
    ops: Sequence[ops.Op]
    plan: Callable[[Target], Calls]

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(op.name for op in self.ops))


def groups(listed: Sequence[ops.Op]) -> Iterator[Group]:
    listed = _angles_first(listed)
    done = 0
    while done < len(listed):
        op = listed[done]
        ahead = listed[done : done + _LONGEST]
        group = _residual_norm(ahead) or _preparation(ahead) or Group([op], partial(PLANNERS[type(op)], op))
        yield group
        done += len(group.ops)


def _angles_first(listed: Sequence[ops.Op]) -> list[ops.Op]:
    """Moves `Angles` ahead of the QK norms. The first layer emits it after them, which would prevent their fusion."""
    ordered: list[ops.Op] = []
    for op in listed:
        place = len(ordered)
        while isinstance(op, ops.Angles) and place and isinstance(before := ordered[place - 1], ops.Norm):
            if not (_plain(before) and apart(before.x, op.out)):
                break
            place -= 1
        ordered.insert(place, op)
    return ordered


def _residual_norm(ahead: Sequence[ops.Op]) -> Group | None:
    match ahead:
        case [ops.Add() as add, ops.Norm(gate=None) as after, *_] if add.y is not None and same(add.out, after.x):
            # A pooled buffer may have held the branch's output, in rows of another length.
            safe = all(same(after.out, x) or apart(after.out, x) for x in (add.x, add.y, add.out))
            if safe and after.out.dtype == add.out.dtype:
                return Group([add, after], partial(norm.norm, after, residual=add))
    return None


def _plain(op: ops.Norm) -> bool:
    return op.weight is not None and op.bias is None and op.gate is None and not op.center and same(op.x, op.out)


def _preparation(ahead: Sequence[ops.Op]) -> Group | None:
    """The queries' operations and the keys' touch different columns, so they may come interleaved in any way."""
    run: list[Any] = list(takewhile(lambda op: isinstance(op, ops.Norm | ops.Rotate | ops.WritePages), ahead))
    writes = [op for op in run if isinstance(op, ops.WritePages)]
    if len(writes) != 2:
        return None
    keys, values = writes
    of_keys = [op for op in run if op is not values and not apart(op.x, keys.x)]
    of_queries = [op for op in run if op is not values and op not in of_keys]
    kinds = [type(op) for op in of_queries]
    if kinds not in _STAGES or [type(op) for op in of_keys] != [*kinds, ops.WritePages]:
        return None
    pairs = {type(op): [op, twin] for op, twin in zip(of_queries, of_keys, strict=False)}
    fused = heads.Preparation(pairs.get(ops.Norm, []), pairs.get(ops.Rotate, []), keys, values)
    return Group(run, partial(heads.prepare, fused)) if _can_fuse(fused) else None


def _can_fuse(fused: heads.Preparation) -> bool:
    q = fused.q
    k = fused.keys.x
    v = fused.values.x
    keys = fused.keys
    values = fused.values
    if fused.norms:
        of_q, of_k = fused.norms
        alike = of_q.eps == of_k.eps and of_k.x.shape == k.shape and q.shape[2] == k.shape[2]
        if not (alike and _plain(of_q) and _plain(of_k) and same(of_k.x, k)):
            return False
    if fused.rotations:
        first, second = fused.rotations
        width = first.x.shape[2]
        if not (same(first.angles, second.angles) and first.interleaved == second.interleaved):
            return False
        if not all(op.x.shape[1] == x.shape[1] and same(op.x, x[..., :width]) for op, x in ((first, q), (second, k))):
            return False
    one_table = keys.batch is values.batch and same(keys.table, values.table) and keys.pages is not values.pages
    return one_table and k.shape[1] == v.shape[1] and all(apart(a, b) for a, b in combinations((q, k, v), 2))
