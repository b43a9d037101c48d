"""A precision plan: the format in which each role's weights are held."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from specloom.blocks.catalog import find_block
from specloom.blocks.core.parameters import Band, Parameter, Storage
from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.errors import RequestError, did_you_mean
from specloom.kernels.schemes import Scheme
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.mapping.rows import fills_of, readable_by_row
from specloom.weights.quantize.rounding import FORMATS
from specloom.weights.quantize.storage import keep_packed
from specloom.weights.readers.converted import converted_file
from specloom.weights.tensors import Tensors

STORAGE: dict[str, Storage] = {
    **FORMATS,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "exact": None,  # as with no plan
}
ROUNDED = ("embedding", "head", "attention", "mlp", "experts", "shared_experts")  # the roles that `default` covers
ROLES = (*ROUNDED, "router", "gates", "positions", "norms", "draft", "default")

_SPELLINGS = {"mixer": "attention", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_OUTSIDE_LAYERS = {"embedding": "embedding", "layer_table": "embedding", "positions": "positions", "head": "head"}
_HEAD_BESIDE = {"int4": "int6", "nvfp4": "fp8"}  # every logit carries the head's error undiluted
_EXAMPLE = '"int8" or "experts=int4,default=int8"'


@dataclass(frozen=True)
class Precision:
    formats: Mapping[str, str]  # by role; empty where there is no plan

    @staticmethod
    def of(plan: Any) -> "Precision":
        """From text such as "int4" or "experts=int4,default=int8", a dict of the same, or None."""
        if plan is None:
            return Precision({})
        if not isinstance(plan, str | Mapping) or not plan:
            raise RequestError(f"quantize must be a format or a plan, such as {_EXAMPLE}, not {plan!r:.40}.")
        entries = [entry.rpartition("=") for entry in plan.split(",")] if isinstance(plan, str) else []
        pairs = [(role if equals else "default", name) for role, equals, name in entries]
        formats: dict[str, str] = {}
        for given, name in plan.items() if isinstance(plan, Mapping) else pairs:
            role = _word(given, ROLES, "role")
            name = _word(name, list(STORAGE), "format")
            if formats.setdefault(role, name) != name:
                raise RequestError(f"quantize: {role} is given both {formats[role]} and {name}. Remove one.")
        if formats.pop("norms", "fp32") not in ("fp32", "exact"):
            raise RequestError("quantize: norms are always held in fp32. Leave them out of the plan.")
        return Precision(formats)

    def __str__(self) -> str:
        return ",".join(f"{role}={self.formats[role]}" for role in ROLES if role in self.formats) or "exact"

    def wanted(self, stack: Decoder) -> Iterator[tuple[Band, Scheme | torch.dtype]]:
        """The bands of which the plan says something."""
        for band, roles in roles_of(stack).items():
            named = [self.formats[role] for role in roles if role in self.formats]
            if isinstance(stack, MtpDecoder) and "draft" in self.formats and roles[0] in (*ROUNDED, "default"):
                named = [self.formats["draft"]]
            if not named and roles[0] in (*ROUNDED, "default"):
                default = self.formats.get("default", "exact")
                named = [_HEAD_BESIDE.get(default, default) if "head" in roles else default]
            if named and (storage := STORAGE[_finest(named)]):
                yield band, storage

    def remarks(self, main: Decoder) -> list[str]:
        """What of the plan cannot be done to this model as it is written."""
        held = roles_of(main).values()
        present = {role for roles in held for role in roles} | {"draft", "default"}
        notes = [f"The plan names {role}, but this model has none." for role in self.formats if role not in present]
        ends = [self.formats[role] for role in ("embedding", "head") if role in self.formats]
        if len(set(ends)) > 1 and ["embedding", "head"] in held:
            notes.append(
                f"The head is tied to the embedding, so both take the finer of their formats, {_finest(ends)}."
            )
        return notes


def choose_storage(
    precision: Precision, stacks: Sequence[Decoder], plans: Sequence[LoadPlan] = (), tensors: Tensors | None = None
) -> list[str]:
    """Settle how each band is held, from what `plans` found in `tensors`. Returns what the user should be told.

    Rounding again can only lose, so weights that are packed in no more bits than the plan asks for stay as they are.
    """
    for stack in stacks:
        for band in roles_of(stack) if tensors else ():  # what was expected of them no longer counts
            band.storage = None
            band.reordered = False
    decoded = {name for plan in plans for name in keep_packed(plan, tensors)} if tensors else set()
    if converted := converted_file(tensors):
        converted.hold(plans)
    for stack, plan in zip(stacks, plans, strict=False):
        assert tensors
        for table in stack.weights.tables:
            table.streamable = all(readable_by_row(fill, tensors) for fill in fills_of(table.band, plan))
    kept = set[Band]()
    changed = set[Band]()
    for band, storage in (choice for stack in stacks for choice in precision.wanted(stack)):
        if not (isinstance(band.storage, Scheme) and _bits(band.storage) <= _bits(storage) <= 8):
            band.storage = storage
            band.reordered = False
            changed.add(band)
        elif band.storage != storage:
            kept.add(band)

    fates: dict[str, list[str]] = {}
    for fill in (fill for plan in plans for fill in plan.fills):
        assert tensors
        part = fill.parts[0]
        stored = tensors.stored[fill.name]
        if part.band in kept:
            fates.setdefault("are already as narrow as the plan asks, so they stay as they are", []).append(
                stored.dtype
            )
        elif part.band in changed and part.scheme and stored.quantized:
            fates.setdefault("are quantised a second time, which adds to their error", []).append(stored.dtype)
        elif part.band not in changed and fill.name in decoded:
            fates.setdefault("cannot stay packed, so they are decoded, and take more memory", []).append(stored.dtype)
    notices = [f"{len(kinds)} tensors ({', '.join(sorted(set(kinds)))}) {fate}." for fate, kinds in fates.items()]
    return notices + ([] if isinstance(stacks[0], MtpDecoder) else precision.remarks(stacks[0]))


def roles_of(stack: Decoder) -> dict[Band, list[str]]:
    """A tied table has two."""
    roles: dict[Band, list[str]] = {}
    tables = {table.band for table in stack.weights.tables}
    for parameter in stack.weights.parameters:
        if parameter.band in tables:
            roles[parameter.band] = ["embedding"]
        elif parameter.band:
            roles.setdefault(parameter.band, []).append(_role(parameter))
    return roles


def bytes_by_role(stacks: Sequence[Decoder], dtype: torch.dtype) -> dict[str, dict[str, int]]:
    """Then by format. The last entry is what no plan can change."""
    sizes: dict[str, Counter[str]] = {}
    for stack in stacks:
        for band, roles in roles_of(stack).items():
            role = "draft" if isinstance(stack, MtpDecoder) else " and ".join(roles)
            sizes.setdefault(role, Counter())[_format_name(band.storage)] += band.nbytes(dtype)
    total = sum(stack.weights.nbytes(dtype) for stack in stacks)
    rest = total - sum(counts.total() for counts in sizes.values())
    return {role: dict(counts) for role, counts in sizes.items()} | {"norms and others": {"exact": rest}}


def _format_name(storage: Storage) -> str:
    return next((name for name in STORAGE if STORAGE[name] == storage), str(storage))


def _bits(storage: Scheme | torch.dtype) -> int:
    return storage.bits if isinstance(storage, Scheme) else 8 * storage.itemsize


def _role(parameter: Parameter) -> str:
    place = parameter.place
    block = find_block(place.block) if place.block else None
    if block is None:
        return _OUTSIDE_LAYERS.get(parameter.role, "default")
    if parameter.role in block.gates:
        return "gates"
    if parameter.role == "router":
        return "router"
    if parameter.stack:
        return "experts"
    return "shared_experts" if "shared" in place.path[1:] else block.plan_role


def _finest(names: Sequence[str]) -> str:
    return max(names, key=lambda name: _bits(STORAGE[name] or torch.float64))


def _word(given: Any, known: Sequence[str], kind: str) -> str:
    word = str(given).strip().lower().removeprefix("torch.")
    if (word := _SPELLINGS.get(word, word)) in known:
        return word
    if kind == "format" and word in ROLES:
        raise RequestError(f"quantize: {word} needs a format, as in {word}=int8.")
    raise RequestError(
        f"quantize: there is no {kind} {word!r:.40}.{did_you_mean(word, known)} The {kind}s are {', '.join(known)}."
    )
