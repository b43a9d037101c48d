"""Packed rows: their bytes, and the weights that they stand for."""

import pytest
import torch

from specloom.kernels.codebooks import codebook
from specloom.kernels.schemes import Scheme
from support.packed import SCHEMES, random_parts

each_scheme = pytest.mark.parametrize("name", SCHEMES)


def by_hand(scheme, parts, row, column):
    def at(name, unit):
        return parts[name][row, column // unit if unit else 0].float().item()

    width = scheme.grid.width if scheme.grid else 1
    code, span = parts["codes"][row, column // width], 256 if scheme.outer == "span" else 0
    if scheme.code == "e4m3":
        value = code.view(torch.float8_e4m3fn).item()
    elif scheme.code == "e2m1":
        value = [0, 0.5, 1, 1.5, 2, 3, 4, 6][code & 7] * (-1 if code & 8 else 1)
    elif scheme.grid:
        book = codebook(scheme.code)
        entry = book.entries[int(code) + 256 * int(at("high", width) if scheme.grid.high else 0)]
        value = float(book.levels[entry[column % width]]) * (-1 if scheme.grid.signed and at("signs", 1) else 1)
    elif not scheme.integer:
        value = float(codebook(scheme.code).levels[int(code)])
    else:
        value = int(code) - (at("zeros", scheme.group) if scheme.zeros else 0 if scheme.minima else 2**scheme.bits / 2)
    scale = 2 ** (at("scales", scheme.group) - 127) if scheme.scale == "e8m0" else at("scales", scheme.group)
    scale = 2 * scale + 1 if scheme.scale == "odd4" else scale
    weight = value * scale * (at("outer", span) if scheme.outer else 1)
    if scheme.minima:
        weight -= at("minima", scheme.group) * (at("outer_minima", span) if scheme.outer else 1)
    return weight


@each_scheme
@pytest.mark.parametrize("columns", [7, 48, 300])
def test_rows_decode_by_the_formula(name, columns):
    scheme = SCHEMES[name]
    parts = random_parts(scheme, 2, columns, torch.Generator().manual_seed(columns))
    rows = scheme.pack(**parts)
    assert torch.equal(scheme.unpack(rows, columns)["codes"], parts["codes"])
    expected = torch.tensor([[by_hand(scheme, parts, row, column) for column in range(columns)] for row in (0, 1)])
    torch.testing.assert_close(scheme.decode(rows, columns), expected, rtol=1e-6, atol=1e-7)


@each_scheme
def test_a_slice_of_columns_keeps_its_weights(name):
    scheme = SCHEMES[name]
    rows = scheme.pack(**random_parts(scheme, 3, 800, torch.Generator().manual_seed(0)))
    sliced = scheme.slice_columns(rows, 800, 256, 300)
    assert torch.equal(scheme.decode(sliced, 300), scheme.decode(rows, 800)[:, 256:556])
    within_a_group = scheme.slice_columns(rows, 800, first := 264 if scheme.grid else 260, 8)
    assert torch.equal(scheme.decode(within_a_group, 8), scheme.decode(rows, 800)[:, first : first + 8])


@pytest.mark.parametrize(
    ("code", "column", "value", "stored"),
    [
        ("int2", 22, 3, {6: 0x0C}),
        ("int3", 22, 5, {6: 0x04, 10: 0x20}),
        ("int4", 3, 9, {3: 0x09}),
        ("int4", 19, 9, {3: 0x90}),
        ("int5", 22, 17, {6: 0x10, 18: 0x20}),
        ("int6", 5, 0x31, {5: 0x01, 17: 0x0C}),
        ("int6", 30, 0x20, {22: 0x80}),
        ("int8", 30, 200, {30: 200}),
    ],
)
def test_the_bytes_of_a_row_are_those_that_converted_checkpoints_hold(code, column, value, stored):
    codes = torch.zeros(1, 32, dtype=torch.uint8)
    codes[0, column] = value
    (row,) = Scheme(code).pack(codes, scales=torch.tensor(1.5)).tolist()
    assert row[:4] == [0x00, 0x3E, 0, 0]
    assert {place: byte for place, byte in enumerate(row[4:]) if byte} == stored


@pytest.mark.parametrize(
    "fields",
    [
        {"group": 24},
        {"code": "int7"},
        {"minima": True, "scale": "e8m0"},
        {"code": "e2m1", "zeros": True},
        {"scale": "int4"},
    ],
)
def test_fields_that_make_no_scheme_are_refused(fields):
    with pytest.raises(ValueError, match="not a scheme"):
        Scheme(**{"code": "int4", **fields})
