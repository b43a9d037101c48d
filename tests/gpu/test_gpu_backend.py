"""Choosing the backend, its self-check, its errors, and the Qwen specs on it."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

import specloom
from specloom.engine.execute import placement
from specloom.engine.model import engine_of, loaded_of
from specloom.errors import RequestError, ResourceError
from specloom.kernels import ops
from specloom.kernels.layouts import HostRows
from specloom.parity.fuzz.fuzzing import Fuzzer
from support import tiny
from support.depth import DEEP
from support.gpu import DEVICE, TritonBackend
from support.kernels import OPERATIONS

from specloom.kernels.triton import backend as triton_backend  # isort: skip (support.gpu skips where it is missing)
from specloom.kernels.triton import fusion, samples, self_check  # isort: skip

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
GPU = torch.device("cuda", 0)


@pytest.fixture
def reasons(monkeypatch):
    """The backend's answer each time that it was asked whether it declines an operation."""
    declines, given = TritonBackend.declines, []
    monkeypatch.setattr(TritonBackend, "declines", lambda self, op: given.append(declines(self, op)) or given[-1])
    return given


@pytest.mark.parametrize("spec", ["qwen3", "qwen3_5_moe", *(("qwen3_moe", "qwen3_5", "qwen3_next") if DEEP else ())])
def test_a_spec_agrees_with_transformers_with_nothing_declined(spec, reasons):
    report = Fuzzer.of(spec, backend="triton").run(max(1, settings().max_examples // 12), seed=0)
    assert report.failure is None, report
    assert set(reasons) == {None}


def test_a_quantised_model_agrees_with_the_reference_with_nothing_declined(reasons):
    config, plan = tiny.config("qwen3_moe", **SMALL), "experts=int4,head=nvfp4,embedding=bf16,router=fp8,default=int8"
    ours, theirs = (
        specloom.from_config(config, device, backend=backend, quantize=plan, memory="64MiB")([[1, 2, 3]]).logits
        for device, backend in ((DEVICE, "triton"), ("cpu", "reference"))
    )
    tiny.assert_same(ours.cpu(), theirs)
    assert set(reasons) == {None}


def test_streamed_experts_agree_with_transformers_with_nothing_declined(tmp_path, reasons):
    reference, ids = tiny.saved(tmp_path, "qwen3_moe", **SMALL), torch.tensor([[1, 2, 3]])
    with specloom.load(tmp_path, device=DEVICE, backend="triton", expert_cache=1, memory="64MiB") as model:
        tiny.assert_same(model(ids).logits.cpu(), reference(ids).logits)
    assert set(reasons) == {None}


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Builds a model whose kernels have yet to be checked. Compiled kernels stay in the usual cache."""
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_notes", lambda: tmp_path)
    triton_backend._warn_once.cache_clear()

    def build(family="qwen3", strict=True, **options):
        model = specloom.from_config(tiny.config(family, **SMALL), DEVICE, backend="triton", memory="64MiB", **options)
        engine_of(model).runner.backend.checks, engine_of(model).runner.backend.strict = True, strict
        return model

    return build


def test_sound_kernels_pass_and_are_not_checked_again(checked, monkeypatch):
    compare, compared = self_check._compare, []
    monkeypatch.setattr(self_check, "_compare", lambda listed, *rest: compared.append(listed) or compare(listed, *rest))
    checked("qwen3_5_moe_text", dtype="bfloat16").generate([1, 2], 2)
    groups = {tuple(sorted({op.name for op in listed})) for listed in compared}
    assert groups >= {("Add", "Norm"), ("Norm", "Rotate", "WritePages"), ("Attend",), ("Experts",), ("DeltaRule",)}

    compared.clear()
    self_check._verdicts.clear()  # as in another process
    checked("qwen3_5_moe_text", dtype="bfloat16").generate(tiny.tokens(5), 1)
    assert compared == []


def wrong_activation(op, target):
    return fusion.pointwise.activate(ops.Activate(ops.Activation("relu"), op.x, op.y, op.out), target)


def test_it_has_a_kernel_for_every_operation_but_formula():
    assert set(fusion.PLANNERS) == OPERATIONS - {ops.Formula, ops.Recur}


def failing_launch(op, target):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(("planner", "fault"), [(wrong_activation, "is off by"), (failing_launch, "shared memory")])
def test_a_faulty_kernel_is_an_error_or_gives_way(checked, monkeypatch, caplog, planner, fault):
    monkeypatch.setitem(fusion.PLANNERS, ops.Activate, planner)
    monkeypatch.setattr(samples, "STEPS", samples.STEPS[:1])
    with pytest.raises(ResourceError, match=f"Activate failed its self-check.*{fault}.*backend auto"):
        checked()([[1, 2, 3]])

    model = checked(strict=False)
    with caplog.at_level(logging.WARNING, "specloom"):
        logits = model([[1, 2, 3]]).logits
    (warning,) = caplog.messages
    assert "Activate" in warning
    reference = specloom.from_config(tiny.config("qwen3", **SMALL), "cpu", backend="reference")
    tiny.assert_same(logits.cpu(), reference([[1, 2, 3]]).logits)


def test_only_a_gpu_gets_triton_unasked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert placement.choose_backend("auto", torch.device("cpu")).name != "triton"
    assert not placement.choose_backend("auto", GPU).strict
    assert placement.choose_backend("triton", GPU).strict


def test_without_the_package_auto_warns_and_triton_refuses(monkeypatch, caplog):
    monkeypatch.setattr(placement, "find_spec", lambda name: None)
    assert placement.choose_backend("auto", GPU).name == "reference"
    assert "triton package" in caplog.text
    with pytest.raises(ResourceError, match="pip install triton"):
        placement.choose_backend("triton", GPU)


def test_with_no_gpu_and_no_interpreter_it_says_what_is_missing():
    code = (
        "import sys, torch; from specloom.engine.execute.placement import choose_backend, choose_device\n"
        "choose_backend('auto', choose_device('auto', 'auto')); assert 'specloom.kernels.triton' not in sys.modules\n"
        "choose_backend('triton', choose_device('auto', 'triton'))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert "ResourceError: the triton backend needs an NVIDIA GPU" in done.stderr
    assert "TRITON_INTERPRET=1" in done.stderr


def test_running_out_of_gpu_memory_names_the_sizes_and_the_options(monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    model = specloom.from_config(tiny.config("qwen3"), DEVICE, backend="triton", memory="64MiB")
    monkeypatch.setattr(engine_of(model).runner.workspace, "view", exhausted)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**33))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2**32)
    with pytest.raises(ResourceError, match=r"3 tokens.*8\.0 GiB.*4\.0 GiB.*1\.0 MiB.*max_batch_tokens"):
        model.generate([1, 2, 3], 1)


def decoder_of(**changes):
    return loaded_of(specloom.from_config(tiny.config("qwen3", **changes))).stacks[0]


def test_a_host_table_takes_no_room_on_the_device(monkeypatch):
    empty, decoder, pinned = torch.empty, decoder_of(), []
    monkeypatch.setattr(
        torch, "empty", lambda *size, pin_memory=False, **rest: pinned.append(pin_memory) or empty(*size, **rest)
    )
    assert placement.choose_host_embedding("cpu", GPU, decoder)
    placement.Placement(torch.float32, torch.device("meta"), TritonBackend(), host_embedding=True).allocate_weights(
        decoder
    )
    table = decoder.embedding.table.layout
    assert isinstance(table, HostRows) and table.data.is_cpu
    assert sum(pinned) == 1
    assert decoder.head.weight.layout.data.is_meta


def test_a_table_that_cannot_stay_on_the_host_is_refused():
    with pytest.raises(RequestError, match="tied"):
        placement.choose_host_embedding("cpu", GPU, decoder_of(tie_word_embeddings=True))
    with pytest.raises(RequestError, match="embedding_device must be cpu or"):
        placement.choose_host_embedding("cuda:1", GPU, decoder_of())
    assert not placement.choose_host_embedding("cpu", torch.device("cpu"), decoder_of(tie_word_embeddings=True))
