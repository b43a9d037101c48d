"""Random quantised weights, in the scheme of each file format."""

import torch

from specloom.kernels.codebooks import codebook
from specloom.kernels.schemes import SCALE_TYPES, Scheme

SCHEMES = {
    "q8_0": Scheme("int8"),
    "q4_0": Scheme("int4"),
    "q5_0": Scheme("int5"),
    "q4_k": Scheme("int4", 32, "int8", outer="span", minima=True),
    "q5_k": Scheme("int5", 32, "int8", outer="span", minima=True),
    "q6_k": Scheme("int6", 16, "int8", outer="span"),
    "awq": Scheme("int4", 128, zeros=True),
    "int4_64": Scheme("int4", 64, "bfloat16"),
    "int8_rows": Scheme("int8", 0, "float32", zeros=True),
    "fp8_blocks": Scheme("e4m3", 128, "float32"),
    "fp8_rows": Scheme("e4m3", 0, "float32"),
    "nvfp4": Scheme("e2m1", 16, "e4m3", outer="row"),
    "mxfp4": Scheme("e2m1", 32, "e8m0"),
    "q4_1": Scheme("int4", minima=True),
    "q2_k": Scheme("int2", 16, "uint4", outer="span", minima=True),
    "q3_k": Scheme("int3", 16, "int8", outer="span"),
    "tq2_0": Scheme("int2", 256),
    "q1_0": Scheme("sign", 128),
    "iq4_xs": Scheme("iq4", 32, "int8", outer="span"),
    "iq3_s": Scheme("iq3_s", 32, "odd4", outer="span"),
    "iq3_xxs": Scheme("iq3_xxs", 32, "odd4", outer="span"),
    "iq2_s": Scheme("iq2_s", 16, "odd4", outer="span"),
    "iq2_xs": Scheme("iq2_xs", 16, "odd4", outer="span"),
    "iq2_xxs": Scheme("iq2_xxs", 32, "odd4", outer="span"),
    "iq1_m": Scheme("iq1", 16, "odd4", outer="span"),
    "nf4": Scheme("nf4", 64, "float32"),
}
ODD = [Scheme("int4", 16, zeros=True), Scheme("int6", 48, "float32", zeros=True), Scheme("int5", 64, "e8m0")]
ODD += [Scheme("int2", 64, zeros=True), Scheme("int3", 128, "bfloat16", minima=True)]


def random_parts(scheme, rows, columns, generator):
    """The arguments of `scheme.pack`. The weights are of about the size 1 / sqrt(columns)."""

    def integers(name, low, high):
        return torch.randint(low, high, (rows, lengths[name]), generator=generator)

    def around(name, size):
        return size * (0.5 + torch.rand(rows, lengths[name], generator=generator))

    layout = scheme.parts(columns)
    lengths = {name: part.length for name, part in layout.items()} | {"codes": -(-columns // layout["codes"].columns)}
    coded = [name for name in ("codes", "high", "signs") if name in layout]
    parts = {name: integers(name, 0, 2 ** layout[name].bits).to(torch.uint8) for name in coded}
    codes = parts["codes"]
    if scheme.code == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0  # not a number
    book = codebook(scheme.code)
    size = float(abs(book.levels).max()) / 2 if book else 100 if scheme.code == "e4m3" else 2**scheme.bits / 3
    step = columns**-0.5 / size
    if layout["scales"].bits == 4:
        parts["scales"] = integers("scales", 0, 16).to(torch.uint8)
        parts["outer"] = around("outer", step / 16).half()
    elif scheme.scale == "int8":
        parts["scales"] = integers("scales", *((0, 64) if scheme.minima else (-128, 128))).to(torch.int8)
        parts["outer"] = around("outer", step / 50).half()
    elif scheme.scale == "e8m0":
        parts["scales"] = (around("scales", step).log2() + 127).round().to(torch.uint8)
    elif scheme.outer:
        parts["scales"], parts["outer"] = around("scales", 50).to(SCALE_TYPES[scheme.scale]), around("outer", step / 50)
    else:
        parts["scales"] = around("scales", step).to(SCALE_TYPES[scheme.scale])
    if scheme.minima and scheme.outer:
        most = min(64, 2 ** layout["minima"].bits)
        parts["minima"] = integers("minima", 0, most).to(torch.uint8)
        parts["outer_minima"] = around("outer_minima", step * 2**scheme.bits * 0.64 / most).half()
    elif scheme.minima:
        parts["minima"] = around("minima", step * 2**scheme.bits / 2).to(SCALE_TYPES[scheme.scale])
    if scheme.zeros:
        parts["zeros"] = integers("zeros", 2**scheme.bits // 4, 2**scheme.bits * 3 // 4).to(torch.uint8)
    return parts


def random_rows(scheme, rows, columns, generator):
    return scheme.pack(**random_parts(scheme, rows, columns, generator))


def in_int16(isa, scheme, tokens):
    """Whether a 16-bit model multiplies these codes as 16-bit integers."""
    group = {"int8": 32, "iq4": 32, "iq2_xxs": 32, "iq2_s": 16, "iq2_xs": 16}.get(scheme.code)
    return isa == "avx2" and tokens >= 7 and group and scheme.group % group == 0 and not (scheme.zeros or scheme.minima)
