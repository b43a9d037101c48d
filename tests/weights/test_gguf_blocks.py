"""GGUF's tensor types, against the `gguf` package's own decoders, and llama.cpp's if it is installed."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

from specloom.engine.gguf import blocks
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from support import gguf_files
from support.packed import SCHEMES

NATIVE = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]
PACKED = [*NATIVE, "Q4_1", "Q5_1", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS"]
PACKED += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"]
TYPES = {kind.name: kind for kind in blocks._TYPES.values()}


def stored(tmp_path, kind, shape):
    """A file with one tensor of random blocks, and its weights by the maker's package."""
    raw = gguf_files.random_blocks(kind, shape)
    path = gguf_files.write(tmp_path / "one.gguf", "llama", {}, {"first": torch.ones(3), "w": raw})
    return GgufTensors([LocalFile(path)], "one.gguf"), raw.decoded()


@pytest.fixture
def rearranging(backend, monkeypatch):
    if backend == "reference":
        monkeypatch.setattr(blocks, "_native", lambda: None)
    else:
        assert blocks._native()


@pytest.mark.usefixtures("rearranging")
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("kind", PACKED)
def test_packed_rows_hold_exactly_the_same_weights(tmp_path, monkeypatch, kind, count):
    monkeypatch.setattr("specloom.engine.gguf.tensors._SLICE_BYTES", 700)
    columns = count * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    tensors, theirs = stored(tmp_path, kind, (3, 9, columns))
    scheme, rows = tensors.stored["w"].scheme, tensors.read_packed("w", 4, 22)
    assert scheme == SCHEMES.get(kind.lower(), scheme)
    assert torch.equal(scheme.decode(rows, columns), theirs.flatten(0, 1)[4:26])
    assert torch.equal(scheme.pack(**scheme.unpack(rows, columns)), rows)  # the padding is zeros


@pytest.mark.parametrize("kind", PACKED)
def test_any_range_of_weights_can_be_read(tmp_path, kind):
    tensors, theirs = stored(tmp_path, kind, (4, 512))
    assert tensors.stored["w"].quantized
    assert torch.equal(tensors.read("w", 301, 1000), theirs.flatten()[301:1301])


def test_any_rows_of_a_large_tensor_take_about_its_size():
    sizes = {
        name: kind.packing.scheme.row_bytes(4096) / kind.nbytes(4096) for name, kind in TYPES.items() if kind.packing
    }
    assert {name for name, size in sizes.items() if size > 1.1} == {"TQ1_0"}  # whose digits take two bits each


@pytest.mark.parametrize(
    ("kind", "raw", "weights"),
    [
        ("Q1_0", [0, 0x3E, 0b110, *[0] * 14, 0x80], [-1.5, 1.5, 1.5, *[-1.5] * 124, 1.5]),
        ("Q2_0", [0, 0x3E, 0b11100100, *[0x55] * 14, 0x95], [-1.5, 0, 1.5, 3, *[0] * 59, 1.5]),
        ("F8_E4M3", [0x38, 0xC4, 0x01, 0x7E, 0], [1, -3, 2**-9, 448, 0]),
    ],
)
def test_types_that_are_newer_than_the_package(kind, raw, weights):
    assert TYPES[kind].decode(np.array(raw, np.uint8)).tolist() == weights


@pytest.mark.parametrize("kind", [*PACKED, "Q1_0", "Q2_0", "F8_E4M3"])
def test_what_the_quantiser_of_llama_cpp_writes_decodes_as_it_does_there(kind):
    ggml = pytest.importorskip("llama_cpp").llama_cpp._lib
    count = 4 * 512
    weights = np.random.default_rng(0).standard_t(4, count).astype(np.float32)
    importance, theirs, raw = np.ones_like(weights), np.empty_like(weights), np.empty(TYPES[kind].nbytes(count), "u1")
    sizes = map(ctypes.c_int64, (0, 4, 512))
    ggml.ggml_quantize_chunk(TYPES[kind].packing.number, weights.ctypes, raw.ctypes, *sizes, importance.ctypes)
    decode = getattr(ggml, f"dequantize_row_{kind.lower().replace('_k', '_K')}")
    decode(raw.ctypes, theirs.ctypes, ctypes.c_int64(count))
    assert np.corrcoef(weights, theirs)[0, 1] > 0.6
    assert np.array_equal(TYPES[kind].decode(raw).numpy(), theirs)


def test_threads_read_at_once_and_the_bytes_are_where_they_are_said_to_be(tmp_path):
    tensors, theirs = stored(tmp_path, "Q5_K", (16, 8, 512))
    with ThreadPoolExecutor(4) as pool:
        experts = list(pool.map(lambda expert: tensors.read_packed("w", 8 * expert, 8), range(16)))
    assert torch.equal(tensors.stored["w"].scheme.decode(torch.cat(experts), 512), theirs.flatten(0, 1))
    ((path, start, length),) = tensors.stored["w"].extents
    raw = np.fromfile(path, np.uint8, length, offset=start)
    assert np.array_equal(gguf.dequantize(raw, gguf.GGMLQuantizationType.Q5_K), theirs.flatten().numpy())
