"""Rounding weights to each format."""

import pytest
import torch
from gguf import GGMLQuantizationType, dequantize
from gguf import quantize as their_quantize

from specloom import SpecloomError
from specloom.weights.quantize import rounding
from specloom.weights.quantize.rounding import FORMATS, quantize

each_format = pytest.mark.parametrize("name", FORMATS)


def weights(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))


def rounded(values, name):
    return FORMATS[name].decode(quantize(values, FORMATS[name]), values.shape[1])


def error(ours, values):
    return float((ours - values).norm() / values.norm())


def test_int8_is_q8_0_and_int4_beats_q4_0_in_as_many_bytes():
    values, theirs = (weights(64, 576) * 0.05).bfloat16().float(), {}
    for name, kind in (("int8", GGMLQuantizationType.Q8_0), ("int4", GGMLQuantizationType.Q4_0)):
        blocks = their_quantize(values.numpy(), kind)
        assert quantize(values, FORMATS[name]).nbytes == blocks.nbytes
        theirs[name] = torch.from_numpy(dequantize(blocks, kind))
    assert torch.equal(rounded(values, "int8"), theirs["int8"])
    assert error(rounded(values, "int4"), values) < 0.96 * error(theirs["int4"], values)


@pytest.mark.parametrize("size", [0.002, 1, 300])
@pytest.mark.parametrize("columns", [7, 52, 300])
@pytest.mark.parametrize(
    ("name", "bound"), [("int8", 0.006), ("int6", 0.02), ("int4", 0.09), ("fp8", 0.028), ("nvfp4", 0.09)]
)
def test_the_error_is_that_of_the_formats_bits(name, bound, columns, size):
    values = weights(40, columns) * size
    assert error(rounded(values, name), values) < bound


@each_format
def test_the_bytes_depend_on_neither_slices_nor_threads(name, monkeypatch):
    values = weights(301, 300).bfloat16()
    whole = quantize(values, FORMATS[name])
    assert torch.equal(torch.cat([quantize(part, FORMATS[name]) for part in values.split([1, 17, 283])]), whole)
    monkeypatch.setattr(rounding, "_CHUNK", 50_000)
    torch.set_num_threads(3)
    try:
        assert torch.equal(quantize(values.T.contiguous().T, FORMATS[name]), whole)
    finally:
        torch.set_num_threads(1)


@each_format
def test_zeros_stay_zeros_and_tiny_weights_stay_tiny(name):
    values = weights(3, 96)
    values[0], values[1, 32:64], values[2] = 0, 0, 1e-42
    ours = rounded(values, name)
    assert not ours[0].any() and not ours[1, 32:64].any() and ours[2].abs().max() < 1e-30
    assert error(ours[1], values[1]) < 0.1


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_no_number_is_refused(name, value):
    values = weights(2, 40)
    values[1, 39] = value
    with pytest.raises(SpecloomError, match=r"up\.weight holds NaN or infinity"):
        quantize(values, FORMATS[name], "up.weight")


@pytest.mark.parametrize(("name", "value"), [("int4", 1e6), ("int8", -1e7), ("int6", 1e9), ("int6", 3e38)])
def test_a_scale_that_overflows_is_refused(name, value):
    values = weights(2, 40)
    values[0, 3] = value
    with pytest.raises(SpecloomError, match=r"up\.weight holds .* overflows the float16 scales"):
        quantize(values, FORMATS[name], "up.weight")
    assert max(error(rounded(values, other).double(), values.double()) for other in ("fp8", "nvfp4")) < 0.01
