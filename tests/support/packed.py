"""Random quantised weights, in the scheme of each file format."""

import torch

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
}
ODD = [Scheme("int4", 16, zeros=True), Scheme("int6", 48, "float32", zeros=True), Scheme("int5", 64, "e8m0")]


def random_parts(scheme, rows, columns, generator):
    """The arguments of `scheme.pack`. The weights are of about the size 1 / sqrt(columns)."""

    def integers(name, low, high):
        return torch.randint(low, high, (rows, lengths[name]), generator=generator)

    def around(name, size):
        return size * (0.5 + torch.rand(rows, lengths[name], generator=generator))

    lengths = {name: part.length for name, part in scheme.parts(columns).items()} | {"codes": columns}
    codes = integers("codes", 0, 2**scheme.bits).to(torch.uint8)
    if scheme.code == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0  # not a number
    step = columns**-0.5 / {"e4m3": 100, "e2m1": 3}.get(scheme.code, 2**scheme.bits / 3)
    parts = {"codes": codes}
    if scheme.scale == "int8":
        parts["scales"] = integers("scales", *((0, 64) if scheme.minima else (-128, 128))).to(torch.int8)
        parts["outer"] = around("outer", step / 50).half()
    elif scheme.scale == "e8m0":
        parts["scales"] = (around("scales", step).log2() + 127).round().to(torch.uint8)
    elif scheme.outer:
        parts["scales"], parts["outer"] = around("scales", 50).to(SCALE_TYPES[scheme.scale]), around("outer", step / 50)
    else:
        parts["scales"] = around("scales", step).to(SCALE_TYPES[scheme.scale])
    if scheme.minima:
        parts["minima"] = integers("minima", 0, 64).to(torch.uint8)
        parts["outer_minima"] = around("outer_minima", step * 2**scheme.bits / 100).half()
    if scheme.zeros:
        parts["zeros"] = integers("zeros", 2**scheme.bits // 4, 2**scheme.bits * 3 // 4).to(torch.uint8)
    return parts


def random_rows(scheme, rows, columns, generator):
    return scheme.pack(**random_parts(scheme, rows, columns, generator))
