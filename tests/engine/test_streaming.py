"""Streamed experts give the resident model's answers, bit for bit."""

import gc
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import specloom
from specloom import SpecloomError
from specloom.engine.execute.placement import Placement
from specloom.engine.expert_streaming import files as expert_files
from specloom.engine.expert_streaming import read_ahead, streaming
from specloom.engine.load import memory as budget
from specloom.engine.load.opening import config_source
from specloom.engine.load.options import LoadOptions
from specloom.engine.model import loaded_of
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.reference import ReferenceBackend
from specloom.weights import thread_pool
from specloom.weights.quantize.precision import Precision, choose_storage
from support import tiny
from support.streaming import PROMPT, answers, assert_streams, load, stats

SIZES = {"num_experts": 12, "num_experts_per_tok": 5, "num_hidden_layers": 3}
EXPERT = 3 * 22 * 36 * 4  # bytes
ONE_SLOT = f"{EXPERT}B"
ON_CPU = Placement(torch.float32, torch.device("cpu"), ReferenceBackend())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    tiny.tokenizer().save_pretrained(folder)
    tiny.saved(folder, "qwen3_moe", **SIZES)
    return folder


@pytest.fixture(scope="module")
def resident(folder):
    return load(folder)


@pytest.fixture(scope="module")
def expected(folder):
    return answers(load(folder))


@pytest.fixture
def own_copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "mixture")


def stacks_of(config):
    return [config_source(config).blueprint(None, None).decoder]


@pytest.mark.parametrize("prefetch", [True, False])
def test_any_cache_gives_the_resident_answers(folder, backend, prefetch):
    assert_streams(folder, 4, "1", ONE_SLOT, 12, backend=backend, expert_prefetch=prefetch)


def test_experts_quantised_at_load(folder, caplog):
    assert_streams(folder, 4, quantize="experts=int8", dtype="bfloat16")
    assert "Run specloom convert first" in caplog.text


@pytest.mark.parametrize("device_slots", [1, 4])
def test_host_memory_behind_the_cache_spares_the_files(folder, expected, monkeypatch, device_slots):
    monkeypatch.setattr(streaming, "BACKED_BY_HOST", ("cpu",))
    model = load(folder, expert_cache=device_slots)
    assert answers(model) == expected
    before = stats(model)
    tiny.logits(model, PROMPT)
    again = stats(model) - before
    assert again.host_hits == again.misses > 0 and again.bytes_read == 0


def test_host_memory_may_be_smaller_than_the_cache(folder, expected, monkeypatch):
    monkeypatch.setattr(streaming, "BACKED_BY_HOST", ("cpu",))
    monkeypatch.setattr(streaming, "available_memory", lambda _: 1)
    model = load(folder, expert_cache=4)
    assert answers(model) == expected and not stats(model).host_hits


def test_layers_in_several_pools_read_by_several_threads(folder, expected, monkeypatch):
    monkeypatch.setattr(streaming, "POOL_SLOTS", 7)
    monkeypatch.setattr(expert_files, "WORTH_SHARING", 0)
    monkeypatch.setattr(thread_pool, "thread_count", lambda: 2)
    model = load(folder, expert_cache=4)
    assert [m.source.up.count for m in loaded_of(model).stacks[0].weights.mixtures] == [4, 8, 8]
    assert answers(model) == expected


def test_a_step_reads_each_expert_that_it_needs_once(folder):
    every = {"config_overrides": {"num_experts_per_tok": 12}}
    model = load(folder, expert_cache=ONE_SLOT, **every)
    tiny.logits(model, PROMPT)
    assert astuple(stats(model))[:2] == (0, 36) and stats(model).bytes_read == 36 * EXPERT
    model = load(folder, expert_cache=12, **every)
    for _ in range(4):
        tiny.logits(model, PROMPT)
    assert stats(model).describe(2) == "expert cache: 75% hits, 0.2 MB read a token"


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes advice another way")
def test_prefetching_asks_for_the_next_layers_experts_unless_they_are_in_memory(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, length, advice: asked.append((start, length)))
    monkeypatch.setattr(read_ahead.ReadAhead, "_wake", lambda self: read_ahead._advise(self._pending))

    def one_step(warm, **options):
        asked.clear()
        monkeypatch.setattr(read_ahead, "in_page_cache", lambda *_: warm)
        model = load(folder, expert_cache=4, **options)
        tiny.logits(model, PROMPT[:1])
        return model

    assert stats(one_step(False, expert_prefetch=False)).foreseen == 0 and not asked
    assert stats(one_step(True)).foreseen and not asked
    model = one_step(False)
    assert sum(length for _, length in asked) == (3 + 2) * 5 * EXPERT  # each layer's own, and two layers' guesses
    data, weights = (folder / "model.safetensors").read_bytes(), load_file(folder / "model.safetensors")
    names = {weight.numpy().tobytes(): name for name, weight in weights.items()}
    layers = [int(names[data[start : start + length]].split(".")[2]) for start, length in asked[::15]]
    assert layers == [0, 1, 1, 2, 2] and stats(model).misses == 15


def test_a_page_cache_that_has_everything_is_asked_less_until_it_misses(folder, monkeypatch):
    ahead = read_ahead.ReadAhead()
    monkeypatch.setattr(ahead, "_wake", lambda: None)

    def turns_taken(warm):
        monkeypatch.setattr(read_ahead, "in_page_cache", lambda *_: warm)
        taken = 0
        for _ in range(320):
            if not ahead.skip_turn():
                ahead.want([[(folder / "model.safetensors", 0, 8)]])
                taken += 1
        return taken

    assert turns_taken(warm=True) == 32 + 9
    assert turns_taken(warm=False) > 320 - 32


def test_it_turns_itself_on_for_a_model_that_does_not_fit(folder, resident, expected, caplog, monkeypatch):
    weights, options = resident.num_parameters * 4, {"max_batch_tokens": 21, "max_context": 32}
    assert stats(load(folder, memory=2 * weights, **options)) is None and not caplog.text
    assert answers(load(folder, memory=weights, **options)) == expected
    assert "its experts stay on disk" in caplog.text
    with pytest.raises(SpecloomError, match="but its weights take"):
        load(folder, memory=weights, expert_cache="off", **options)
    with pytest.raises(SpecloomError, match="without its experts"):
        load(folder, memory=weights // 4, **options)
    plan = budget.plan_memory(
        stacks_of(tiny.config("qwen3_moe", **SIZES)), ON_CPU, LoadOptions.of(options | {"memory": 1})
    )
    assert load(folder, memory=plan.total, **options).generate(PROMPT[:3], 1).token_ids  # the least that would run
    monkeypatch.setattr(budget, "available_memory", lambda _: weights)
    assert stats(load(folder, **options)) is not None


def test_a_35b_model_is_planned_within_6_gib(monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda _: 2**34)
    sizes = {"vocab_size": 248_320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16}
    config = sizes | {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262_144}
    stacks = stacks_of(config)
    choose_storage(Precision.of("int4"), stacks)
    plan = budget.require_memory(stacks, replace(ON_CPU, dtype=torch.bfloat16), LoadOptions.of({"memory": "6GiB"}))
    assert plan.reserve == 2**30 and plan.total <= 6 * 2**30 and plan.max_batch_tokens > 1024
    assert plan.experts.per_layer > 24 and plan.bounds.pages[None] * PAGE_SIZE >= 8192


def test_a_second_engine_shares_the_cache_from_another_thread(folder, resident):
    first = load(folder, expert_cache=1)
    second = load(first, speculate=2, expert_prefetch=False)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda model: model.generate(PROMPT, 20).token_ids, [first, second]))
    assert found == [resident.generate(PROMPT, 20).token_ids] * 2 and stats(first) == stats(second)
    first.close()
    assert torch.equal(tiny.logits(second, PROMPT), tiny.logits(resident, PROMPT))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SpecloomError])
def test_a_fetch_that_stops_half_way_spoils_nothing(folder, expected, monkeypatch, error):
    model, transfer, calls = load(folder, expert_cache=12), expert_files.transfer_matrix, iter(range(8))

    def failing(*arguments):
        if next(calls, None) is None:
            raise error
        transfer(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(expert_files, "transfer_matrix", failing)
        model.generate(PROMPT, 2)
    assert answers(model) == expected


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, (1, 1))  # a coarse clock could give the write the time that the file had


@pytest.mark.parametrize(
    ("damage", "how"),
    [
        (lambda path: os.truncate(path, 20_000), "cut short"),
        (overwrite, "changed"),
        (lambda path: os.replace(shutil.copy2(path, path.with_name("new")), path), "changed"),
        (os.remove, "removed"),
    ],
)
def test_a_file_that_changes_after_the_load_is_named(own_copy, damage, how):
    model = load(own_copy, expert_cache=1)
    damage(own_copy / "model.safetensors")
    with pytest.raises(SpecloomError, match=f"model.safetensors was {how} after the model was loaded"):
        model.generate(PROMPT, 2)


def test_the_working_directory_may_change(folder, resident, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    model = load(".", expert_cache=1)
    monkeypatch.chdir(tmp_path)
    assert torch.equal(tiny.logits(model, PROMPT), tiny.logits(resident, PROMPT))


def test_closing_ends_the_threads_and_closes_the_files(own_copy, monkeypatch):
    monkeypatch.setattr(read_ahead, "in_page_cache", lambda *_: False)
    advised, advise = threading.Event(), read_ahead._advise
    monkeypatch.setattr(read_ahead, "_advise", lambda pending: advise(pending) or advised.set())
    others, model = set(threading.enumerate()), load(own_copy, expert_cache=1)
    model.generate(PROMPT, 2)
    assert advised.wait(30)
    threads = set(threading.enumerate()) - others
    assert len(threads) == 2  # one runs the steps, and one reads ahead
    gc.disable()
    try:
        model.close()
        for thread in threads:
            thread.join(30)
            assert not thread.is_alive()
        assert not [file for file in psutil.Process().open_files() if str(own_copy) in file.path]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("1KiB", "is 1.0 KiB, but one expert takes 9.3 KiB"),
        *((value, "must be a size such as") for value in ("0", "-1", "2.5", "many", "0GiB", "", str(2**32))),
        ("900TiB", None),
    ],
)
def test_a_bad_size_is_refused(folder, refused, value, message):
    if message is None:  # it is cut to what there is
        assert loaded_of(load(folder, expert_cache=value)).stacks[0].weights.mixtures[0].source.up.count == 36
    else:
        assert message in refused("generate", folder, "a", "--expert-cache", value)


def test_what_cannot_be_streamed_is_refused(own_copy, llama_folder, resident):
    weights, config = load_file(own_copy / "model.safetensors"), json.loads((own_copy / "config.json").read_text())
    torch.save(weights, own_copy / "pytorch_model.bin")
    (own_copy / "model.safetensors").unlink()
    for call, message in (
        (lambda: load(llama_folder, expert_cache=4), "this model has none"),
        (lambda: load(own_copy, expert_cache=4), "streamed from safetensors or GGUF files"),
        (lambda: load(weights, config=config, expert_cache=4), "streamed from safetensors or GGUF files"),
        (lambda: load(own_copy, memory=resident.num_parameters * 4, max_batch_tokens=8), "but its weights take"),
        (lambda: specloom.from_config(config, "cpu", expert_cache=4), "random weights"),
        (lambda: load(resident, expert_cache=4), "a second engine shares"),
        (lambda: load(own_copy, expert_cache=True), "must be a size such as"),
        (lambda: load(own_copy, expert_prefetch="no"), "must be True or False"),
    ):
        with pytest.raises(SpecloomError, match=message):
            call()
