"""GGUF's tensor types, against the `gguf` package's own decoders."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

from specloom.engine.gguf import blocks
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from support import gguf_files
from support.packed import SCHEMES

PACKED = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]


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
    assert scheme == SCHEMES[kind.lower()]
    assert torch.equal(scheme.decode(rows, columns), theirs.flatten(0, 1)[4:26])
    assert torch.equal(scheme.pack(**scheme.unpack(rows, columns)), rows)  # the padding is zeros


@pytest.mark.parametrize("kind", [*PACKED, "Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ2_XS", "MXFP4"])
def test_any_range_of_weights_can_be_read(tmp_path, kind):
    tensors, theirs = stored(tmp_path, kind, (4, 512))
    assert tensors.stored["w"].quantized
    assert (tensors.stored["w"].scheme is not None) == (kind in PACKED)
    assert torch.equal(tensors.read("w", 301, 1000), theirs.flatten()[301:1301])


def test_threads_read_at_once_and_the_bytes_are_where_they_are_said_to_be(tmp_path):
    tensors, theirs = stored(tmp_path, "Q5_K", (16, 8, 512))
    with ThreadPoolExecutor(4) as pool:
        experts = list(pool.map(lambda expert: tensors.read_packed("w", 8 * expert, 8), range(16)))
    assert torch.equal(tensors.stored["w"].scheme.decode(torch.cat(experts), 512), theirs.flatten(0, 1))
    ((path, start, length),) = tensors.stored["w"].extents
    raw = np.fromfile(path, np.uint8, length, offset=start)
    assert np.array_equal(gguf.dequantize(raw, gguf.GGMLQuantizationType.Q5_K), theirs.flatten().numpy())
