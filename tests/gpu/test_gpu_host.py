"""What the host does around a GPU, with stand-ins for CUDA's own calls."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch

import specloom
from specloom.engine.execute import placement
from specloom.engine.execute.cuda_graphs import run_and_capture
from specloom.engine.model import engine_of
from specloom.engine.parallel.orders import SpanPacker, SpanUnpacker
from specloom.errors import ResourceError
from specloom.kernels import ops
from specloom.kernels.backend import Program
from specloom.kernels.batch import NONE, Span
from specloom.kernels.collectives import Exchange
from specloom.kernels.reference import ReferenceBackend
from specloom.tools.warming import warm_up
from support import tiny
from support.gpu import DEVICE, KeepingCapturer, unchecked_backend

GPU = torch.device("cuda", 0)


def test_memory_that_torch_has_kept_counts_as_free(monkeypatch):
    memory = SimpleNamespace(free=10, kept=70)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (memory.free, 80))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(memory, "free", memory.free + memory.kept))
    assert placement.available_memory(GPU) == 80


def test_an_old_gpu_gets_the_reference(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with caplog.at_level(logging.WARNING):
        assert placement.choose_backend("auto", GPU).name == "reference"
    assert "cuda:0 is sm_75" in caplog.text
    with pytest.raises(ResourceError, match="sm_80 or later"):
        placement.choose_backend("triton", GPU)


def test_exchanges_between_ranks_lie_within_one_graph():
    x = torch.ones(1, 4, device=DEVICE)
    backend = unchecked_backend()
    listed = [ops.Add(x, x, x), Exchange("AllReduce", lambda: x.add_(1)), ops.Add(x, x, x)]
    (replay,) = run_and_capture(Program(listed, backend, ReferenceBackend()).launches, backend, KeepingCapturer())
    replay()
    assert x.tolist() == [[26.0] * 4]


def test_a_step_sends_only_the_pages_that_are_new():
    tables = [{None: list(range(500 * n, 500 * n + 500)), 32: [NONE, 3, 4]} for n in range(20)]
    packer, unpacker = SpanPacker(), SpanUnpacker()

    def sent_bytes():
        spans = [Span([7], 7999, 8000, pages, saves=[]) for pages in tables]
        text = json.dumps(packer.pack(spans))
        assert unpacker.unpack(json.loads(text)) == spans
        return len(text)

    whole = sent_bytes()
    del tables[0]
    tables[3][None].append(12345)
    tables[5][32][1] = NONE
    assert sent_bytes() < whole / 30


def test_warming_up_captures_every_size_of_decoding_step():
    model = specloom.from_config(tiny.config(), "cpu", max_batch_tokens=50)
    runner = engine_of(model).runner
    runner.capturer = KeepingCapturer()
    sizes = []

    def run(spans, taps):
        sizes.append(len(spans))
        return SimpleNamespace(logits=torch.zeros(len(spans), 9), taps={})

    runner.run = run
    warm_up(model)
    assert sizes[-9:] == [50, 48, 32, 24, 16, 8, 4, 2, 1]
