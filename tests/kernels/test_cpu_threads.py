"""The thread pool: many threads, fused loops, and the census of a step."""

import os

import pytest
import torch

import specloom
from specloom.engine.model import engine_of
from specloom.kernels import ops
from specloom.kernels.cpu import CpuBackend, threads
from specloom.kernels.reference import ReferenceBackend
from support import tiny
from support.kernels import Setting, eager_backend, native, run, thread_count

pytestmark = native
in_process = pytest.mark.skipif("SPECLOOM_TEST_RUNNER" in os.environ, reason="the kernels run in another process")


@in_process
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_sixty_four_threads_give_the_logits_of_one(family, monkeypatch):
    monkeypatch.setattr(CpuBackend, "grain", 0)
    model = specloom.from_config(tiny.config(family), "cpu", backend="cpu", prefix_cache=False)
    prompts = [tiny.tokens(length, length) for length in (70, 3)]
    alone = model(torch.tensor(prompts[:1])).logits
    tokens = [answer.token_ids for answer in model.generate_batch(prompts, 3, ignore_eos=True)]
    with thread_count(64):
        torch.testing.assert_close(model(torch.tensor(prompts[:1])).logits, alone, rtol=1e-4, atol=1e-5)
        assert [answer.token_ids for answer in model.generate_batch(prompts, 3, ignore_eos=True)] == tokens
        assert engine_of(model).runner.backend.census(engine_of(model).runner.latest_ops(), 64).barriers > 10


def test_more_threads_than_processors_are_not_started(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert threads.thread_count() == threads.usable_processors() <= os.cpu_count()


def reusing_a_buffer(make):
    """The last operation writes wider rows where the first one reads narrow ones."""
    shared = make.randn(40 * 24)
    middle = make.blank(40, 8)
    wide = make.randn(40, 24)
    narrow = shared[: 40 * 8].view(40, 8)
    return [ops.Add(narrow, narrow, middle), ops.Limit(middle, 0.5, False), ops.Add(wide, None, shared.view(40, 24))]


@pytest.mark.parametrize("count", [1, 3])
def test_operations_are_not_fused_where_one_would_overwrite_later_rows(count):
    ours, theirs = (
        run(each, Setting(threads=count), reusing_a_buffer) for each in (eager_backend(), ReferenceBackend())
    )
    torch.testing.assert_close(ours, theirs)


@in_process
def test_a_census_counts_one_barrier_for_fused_operations():
    x, other = torch.zeros(100, 64), torch.zeros(7, 64)
    left, right = x.split(32, 1)
    fused = [ops.Add(x, x, x), ops.Limit(left, 1.0, False), ops.Add(left, right, right)]
    census = eager_backend().census([*fused, ops.Add(other, None, other)], 16)
    assert (census.barriers, census.tasks) == (2, 107)
    assert 0 < census.serial_seconds < census.ideal_seconds < census.seconds


@in_process
def test_a_small_operation_gets_no_team():
    x = torch.zeros(100, 64)
    assert CpuBackend().census([ops.Add(x, x, x)], 64).barriers == 0
