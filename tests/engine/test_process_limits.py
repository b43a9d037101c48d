"""Under `ulimit -v` or `ulimit -d`, a model that fits runs, and one that does not is refused with the limit's name."""

import resource
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch

import specloom
from specloom.engine.execute.runner import Runner
from specloom.engine.load import memory as budget
from specloom.errors import ResourceError
from support import gguf_files, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")

GIB = 2**30
KINDS = {"ulimit -v": (resource.RLIMIT_AS, "vms"), "ulimit -d": (resource.RLIMIT_DATA, "data")}
LONG = {"max_position_embeddings": 2**20}  # with no limit, its pages would reserve most of the machine
VAST = tiny.config(vocab_size=2**22, hidden_size=288)  # 9 GiB of weights
IDS = tiny.tokens(40)


@pytest.fixture(params=KINDS)
def limit(request):
    return request.param


@contextmanager
def limited(limit, room):
    """The process may grow by `room` bytes."""
    kind, field = KINDS[limit]
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def answer(model):
    return model.generate(IDS, 4, ignore_eos=True).token_ids


@pytest.mark.parametrize("source", ["folder", "gguf", "streamed", "live", "config"])
def test_every_source_loads_twice_and_answers_as_with_no_limit(tmp_path, limit, backend, source):
    reference = tiny.saved(tmp_path, "qwen3_5_moe_text", **LONG)
    file = gguf_files.saved(tmp_path / "model.gguf", gguf_files.reference("llama", **LONG))
    options = {"device": "cpu", "backend": backend}
    load = {
        "folder": lambda: specloom.load(tmp_path, **options),
        "gguf": lambda: specloom.load(file, **options),
        "streamed": lambda: specloom.load(tmp_path, expert_cache=2, **options),
        "live": lambda: specloom.load(reference, **options),
        "config": lambda: specloom.from_config(tmp_path, **options),
    }[source]
    expected = answer(load())
    with limited(limit, GIB):
        models = [load(), load()]
        assert list(map(answer, models)) == [expected] * 2


def test_weights_past_the_limit_are_refused_before_they_are_allocated(limit):
    with limited(limit, GIB), pytest.raises(ResourceError, match=f"does not fit under .*{limit}.* take 9.0 GiB"):
        specloom.from_config(VAST, "cpu")


def test_a_budget_past_the_limit_is_refused(limit):
    with limited(limit, GIB), pytest.raises(ResourceError, match=f"{limit}.* Lower --memory"):
        specloom.from_config(tiny.config(**LONG), "cpu", memory="4GiB")


@pytest.mark.parametrize(("config", "what"), [(VAST, "weights"), (tiny.config(**LONG), "cache")])
def test_an_allocation_that_the_plan_did_not_foresee_names_the_limit(monkeypatch, limit, backend, config, what):
    monkeypatch.setattr(budget, "available_memory", lambda _: 32 * GIB)
    with limited(limit, GIB), pytest.raises(ResourceError, match=f"{limit}.* no room for .* of {what}"):
        specloom.from_config(config, "cpu", backend=backend)


def test_a_step_that_meets_the_limit_names_it_and_the_model_goes_on(llama, monkeypatch, limit):
    expected = answer(llama)
    model = specloom.load(llama, memory="64MiB")
    with monkeypatch.context() as patch, limited(limit, GIB):
        patch.setattr(Runner, "trace", lambda *_: torch.empty(2 * GIB, dtype=torch.uint8))
        with pytest.raises(ResourceError, match=f"{limit}.* no room for a step"):
            answer(model)
    assert answer(model) == expected


def test_a_command_that_meets_the_limit_anywhere_names_it(refused, llama_folder, monkeypatch, limit):
    monkeypatch.setattr(budget, "plan_memory", lambda *_: bytearray(2 * GIB))
    with limited(limit, GIB):
        assert limit in refused("generate", llama_folder, "a", "--device", "cpu")
