"""Holding the tensors of one quantised weight to its encoding, before any of its codes are read."""

from collections.abc import Collection, Mapping, Sequence

import torch

from specloom.kernels.schemes import ScaleType
from specloom.weights.readers.quantized.description import Encoding, ScaleBlock
from specloom.weights.readers.quantized.matrix import QuantizedMatrix
from specloom.weights.readers.quantized.raw import RawTensors

SCALE_TYPES: dict[str, ScaleType] = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
WIDE = ("F32", "BF16", "F16")
_POWERS = ("U8", "F8_E8M0")
_INDICES = ("I32", "I64")


class EncodingMismatch(Exception):
    """The start of a sentence that names the tensor at fault."""


def _spelling(name: str, encoding: Encoding) -> dict[str, str]:
    """The usual name of each tensor that the weight `name` may have."""
    if encoding.layout in ("awq", "gptq"):
        suffixes = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "groups": "g_idx"}
        return {part: f"{name.removesuffix('.weight')}.{suffix}" for part, suffix in suffixes.items()}
    if encoding.layout == "blocks":
        return {"codes": f"{name}_blocks", "scales": f"{name}_scales"}
    suffixes = {"codes": "_packed" * (encoding.layout == "packed"), "scales": "_scale"}
    if encoding.kind == "int":
        suffixes |= {"zeros": "_zero_point", "groups": "_g_idx", "shape": "_shape"}
    if encoding.outer:
        suffixes["outer"] = "_scale_2" if encoding.outer == "times" else "_global_scale"
    return {part: name + suffix for part, suffix in suffixes.items()}


def checked(raw: RawTensors, name: str, stored: Collection[str], encoding: Encoding) -> QuantizedMatrix:
    """`stored` are all the tensors that belong to the weight `name`."""
    names = _names(name, stored, encoding)
    shape = _shape(raw, names, encoding)
    require_type(raw, names["scales"], _scale_types(encoding), encoding)
    if encoding.layout in ("awq", "gptq"):
        block = encoding.blocks[0]
        rows = shape[0]
        groups = _grid(shape, block)[-1]
        require_shape(raw, names["scales"], (groups, rows), shape, encoding)
        require_type(raw, names["zeros"], ["I32"], encoding)
        require_shape(raw, names["zeros"], (groups, _words(rows, encoding)), shape, encoding)
    else:
        block = _block(raw, names["scales"], shape, encoding.blocks, encoding)
        _check_beside_scales(raw, names, shape, block, encoding)
    scale: ScaleType = "float32" if encoding.divides else SCALE_TYPES[raw.dtype(names["scales"])]
    scheme = encoding.scheme(block, shape[-1], scale, "zeros" in names)
    reordered, regular = _grouping(raw, names, name, shape, block, encoding)
    return QuantizedMatrix(raw, names, encoding, shape, block, scheme if regular else None, reordered)


def _scale_types(encoding: Encoding) -> tuple[str, ...]:
    if encoding.scale == "e4m3":
        return ("F8_E4M3",)
    if encoding.scale == "e8m0":
        return _POWERS
    return WIDE + _POWERS if encoding.kind == "e4m3" and not encoding.divides else WIDE


def _names(name: str, stored: Collection[str], encoding: Encoding) -> dict[str, str]:
    usual = _spelling(name, encoding)
    # A name does not say whether a scale multiplies. The tensors of a stack have no `.weight` of their own to extend.
    others = {"scales": [f"{name}_scale_inv", f"{name}_weight_scale"], "outer": [f"{name}_weight_scale_2"]}
    others["scales"].append(f"{name.removesuffix('.weight')}.scale")
    names = {}
    for part in usual:
        known = [usual[part], *(others.get(part, []) if encoding.layout == "plain" else [])]
        if found := next((candidate for candidate in known if candidate in stored), None):
            names[part] = found
    needed = {"codes": True, "scales": True, "zeros": encoding.zeros, "outer": bool(encoding.outer)}
    needed["shape"] = encoding.layout == "packed" and encoding.kind == "int"
    for part in (part for part in needed if needed[part] and part not in names):
        also = f" or {name}_scale_inv" if part == "scales" and str(encoding) == "FP8" else ""
        raise EncodingMismatch(f"{usual[part]}{also} is missing, but {encoding} needs it beside {min(stored)}")
    require_parts(names, stored, encoding)
    return names


def require_parts(names: Mapping[str, str], stored: Collection[str], encoding: Encoding) -> None:
    """`names` are the tensors that a weight must have, by part, and `stored` those that it has."""
    for name in (name for name in names.values() if name not in stored):
        raise EncodingMismatch(f"{name} is missing, but {encoding} needs it beside {min(stored)}")
    if strays := set(stored) - set(names.values()):
        raise EncodingMismatch(f"{min(strays)} has no place beside {names['codes']} in {encoding}")


def _shape(raw: RawTensors, names: Mapping[str, str], encoding: Encoding) -> tuple[int, ...]:
    """That of the weights."""
    name = names["codes"]
    layout = encoding.layout
    dtypes = {"e4m3": ["F8_E4M3"], "e2m1": ["U8", "I8"], "int": ["I8" if layout == "plain" else "I32"]}
    require_type(raw, name, dtypes[encoding.kind], encoding)
    stored = raw.stored[name].shape
    ranks = {"blocks": (3, 4), "awq": (2,), "gptq": (2,)}.get(layout, (2, 3))
    if len(stored) not in ranks or 0 in stored or (layout == "blocks" and stored[-1] != 16):
        raise EncodingMismatch(f"{name} is {list(stored)}, which is not the shape of any matrix in {encoding}")
    if layout == "awq":
        return stored[1] * 8, stored[0]
    if layout == "gptq":
        return stored[1], stored[0] * 32 // encoding.bits
    if layout == "blocks":
        return *stored[:-2], stored[-2] * 32
    if "shape" not in names:
        return *stored[:-1], stored[-1] * (2 if encoding.kind == "e2m1" else 1)
    require_type(raw, names["shape"], _INDICES, encoding)
    require_shape(raw, names["shape"], (len(stored),), stored, encoding)
    shape = tuple(raw.whole(names["shape"]).tolist())
    if stored != (*shape[:-1], _words(shape[-1], encoding) if layout == "packed" else shape[-1]):
        raise EncodingMismatch(
            f"{name} is {list(stored)}, which is not {encoding} of the {list(shape)} in {names['shape']}"
        )
    return shape


def _block(
    raw: RawTensors, name: str, shape: tuple[int, ...], blocks: Sequence[ScaleBlock], encoding: Encoding
) -> ScaleBlock:
    """The first of `blocks` for which `name` has one value each."""
    stored = raw.stored[name].shape
    for block in blocks:
        grid = _grid(shape, block)
        # Makers drop and add axes of size 1. At the full rank, though, a column must not pass for a row.
        loosely = len(stored) != len(grid) and _squeezed(stored) == _squeezed(grid)
        if stored == grid or loosely or (block == (0, 0) and not _squeezed(stored)):
            return block
    raise _misshapen(raw, name, _grid(shape, blocks[0]), shape, encoding)


def _check_beside_scales(
    raw: RawTensors, names: Mapping[str, str], shape: tuple[int, ...], block: ScaleBlock, encoding: Encoding
) -> None:
    if "outer" in names:
        require_type(raw, names["outer"], WIDE, encoding)
        _block(raw, names["outer"], shape, [(0, 0)], encoding)
    if "zeros" in names:
        packs = encoding.layout == "packed" and block[0] == 1 and len(shape) == 2
        require_type(raw, names["zeros"], ["I32"] * packs + ["I8"], encoding)
        if raw.dtype(names["zeros"]) == "I8":
            _block(raw, names["zeros"], shape, [block], encoding)
        else:
            require_shape(raw, names["zeros"], (_words(shape[0], encoding), _grid(shape, block)[-1]), shape, encoding)


def _grouping(
    raw: RawTensors, names: Mapping[str, str], name: str, shape: tuple[int, ...], block: ScaleBlock, encoding: Encoding
) -> tuple[bool, bool]:
    """Whether the columns are out of their groups' order, and whether sorting them gives groups of one size."""
    columns = shape[-1]
    count = _grid(shape, block)[-1]
    if "groups" not in names:
        if encoding.ordered and count > 1:
            missing = _spelling(name, encoding)["groups"]
            raise EncodingMismatch(
                f"{missing} is missing, but the config says that columns were grouped by activation order"
            )
        return False, True
    require_type(raw, names["groups"], _INDICES, encoding)
    require_shape(raw, names["groups"], (columns,), shape, encoding)
    groups = raw.whole(names["groups"]).long()
    plain = torch.arange(columns) // (block[1] or columns)
    if torch.equal(groups, plain) or (not encoding.ordered and bool((groups == -1).all())):  # -1 is "never set"
        return False, True
    if int(groups.min()) < 0 or int(groups.max()) >= count:
        raise EncodingMismatch(f"{names['groups']} names groups outside the {count} that {names['scales']} has")
    return True, torch.equal(groups.sort().values, plain)


def _grid(shape: tuple[int, ...], block: ScaleBlock) -> tuple[int, ...]:
    """The last block of either axis may be partial."""
    return *shape[:-2], *(-(-size // (share or size)) for size, share in zip(shape[-2:], block, strict=True))


def _words(values: int, encoding: Encoding) -> int:
    return -(-values * encoding.bits // 32)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def require_type(raw: RawTensors, name: str, allowed: Sequence[str], encoding: Encoding) -> None:
    if raw.dtype(name) not in allowed:
        raise EncodingMismatch(f"{name} is of type {raw.dtype(name)}, but {encoding} needs {' or '.join(allowed)}")


def require_shape(
    raw: RawTensors, name: str, needed: tuple[int, ...], shape: tuple[int, ...], encoding: Encoding
) -> None:
    if raw.stored[name].shape != needed:
        raise _misshapen(raw, name, needed, shape, encoding)


def _misshapen(
    raw: RawTensors, name: str, needed: tuple[int, ...], shape: tuple[int, ...], encoding: Encoding
) -> EncodingMismatch:
    return EncodingMismatch(
        f"{name} is {list(raw.stored[name].shape)}, but {list(shape)} in {encoding} needs {list(needed)}"
    )
