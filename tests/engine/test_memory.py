"""The budget, int8 pages, and engines that share weights."""

import psutil
import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.load.memory import BATCH_TOKENS
from specloom.engine.load.options import parse_size
from specloom.engine.model import engine_of, loaded_of
from specloom.engine.schedule.cache_manager import longest_sequence
from support import tiny

SLIDING = {"use_sliding_window": True, "sliding_window": 8}
KINDS = {
    "attention": tiny.config(),
    "sliding": tiny.config("qwen3", layer_types=["sliding_attention", "full_attention"], **SLIDING),
    "hybrid": tiny.config("qwen3_next"),
}


def held_bytes(model):
    engine, stacks = engine_of(model), loaded_of(model).stacks
    runners = [engine.runner, *([engine.stepper.proposer.runner] if len(stacks) > 1 else [])]
    tensors = [tensor for group in engine.stepper.cache.paged.values() for tensor in group]
    tensors += [array.data for array in stacks[0].cache_layout.slots]
    weights = sum(stack.weights.nbytes(model.dtype) for stack in stacks)
    return weights + sum(runner.workspace.nbytes for runner in runners) + sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8", "speculate": 2}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_busy_engine_fills_its_budget_and_stays_within_it(kind, options):
    model = specloom.from_config(KINDS[kind], "cpu", memory="4MiB", max_batch_tokens=300, **options)
    for scores in (None, 0):  # the most rows, then the most logits
        model.generate_batch([tiny.tokens(150, seed) for seed in range(8)], 4, prompt_logprobs=scores)
    assert 0.9 * 2**22 < held_bytes(model) <= 2**22


def test_the_default_step_is_the_largest_whose_workspace_fits():
    config, chosen = tiny.config(), []
    for kibibytes in (500, 700, 1000, 1400, 1800, 2200, 9000):
        model = specloom.from_config(config, "cpu", memory=kibibytes * 1024)
        chosen.append(engine_of(model).stepper.scheduler.policy.max_batch_tokens)
    assert chosen == sorted(chosen) and set(chosen) == set(BATCH_TOKENS)


def test_a_window_needs_pages_only_for_itself():
    only = specloom.from_config(tiny.config("qwen3", max_window_layers=0, **SLIDING), "cpu")
    model, prompt = tiny.cramped(only, 2 * 12_288), tiny.tokens(180)  # two pages
    assert model.generate(prompt, 9) == only.generate(prompt, 9)
    # Half the layers slide, so the pages of 144 tokens in all layers hold more than that.
    mixed = tiny.cramped(specloom.from_config(KINDS["sliding"], "cpu"), 9 * 12_288)
    assert longest_sequence(engine_of(mixed).runner.bounds) == 192


def test_a_long_context_costs_nothing_until_it_is_used():
    config, process = tiny.config(max_position_embeddings=262_144), psutil.Process()
    before = process.memory_info().rss
    model = specloom.from_config(config, "cpu", memory="512MiB")
    model.generate(tiny.tokens(50), 5)
    assert held_bytes(model) > 2**28 and process.memory_info().rss - before < 2**26


@pytest.mark.parametrize(("text", "size"), [("10GiB", 10 * 2**30), ("1.5 mb", 1_500_000), ("4k", 4000), (77, 77)])
def test_sizes(text, size):
    assert parse_size(text, "memory") == size


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "100KiB"}, r"memory is 100.0 KiB, but its weights take 199.\d KiB"),
        ({"memory": "lots"}, "a size such as"),
        ({"memory": 0}, "a size such as"),
        ({"memory": 0.5}, "a size such as"),
        ({"kv_dtype": "fp8"}, "auto or int8"),
        ({"prefix_cache": "no"}, "True or False"),
        ({"speculate": -1}, "from 0 to 32"),
        ({"speculate": True}, "from 0 to 32"),
        ({"max_batch_tokens": 0}, "from 1"),
        ({"max_context": 201}, "allows 200"),
        ({"dtype": "bfloat16"}, "another dtype"),
        ({"device": "meta"}, "another device"),
        ({"spec": "llama"}, "another spec"),
        ({"config_overrides": {"rope_theta": 5}}, "another config_overrides"),
    ],
    ids=str,
)
def test_bad_options(llama, options, words):
    with pytest.raises(SpecloomError, match=words):
        specloom.load(llama, **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_int8_pages_are_near_half_the_size_and_near_exact(family, backend):
    config, ids = tiny.config(family, head_dim=64), tiny.tokens(90)
    exact = specloom.from_config(config, "cpu", dtype="bfloat16", backend=backend)
    small = specloom.load(exact, kv_dtype="int8", max_batch_tokens=32)
    assert 0 < tiny.distance(tiny.logits(small, ids), tiny.logits(exact, ids)) < 0.03
    sizes = [sum(tensor[0].nbytes for tensor in engine_of(model).stepper.cache.paged[None]) for model in (small, exact)]
    assert sizes[0] / sizes[1] == (64 + 4) / 128


def test_int8_scales_follow_their_pages_through_the_prefix_cache(llama):
    model, prompt = specloom.load(llama, kv_dtype="int8"), tiny.tokens(27)
    first, again = (model.generate(prompt, 4, logprobs=0) for _ in range(2))
    assert again.cached_tokens == 26
    assert [entry.logprob for entry in again.logprobs] == pytest.approx([e.logprob for e in first.logprobs], abs=2e-3)


def test_a_second_engine_has_the_same_weights_and_its_own_memory(llama_folder, backend):
    first = specloom.load(llama_folder, device="cpu", backend=backend)
    second = specloom.load(first, "float32", "cpu", backend, max_context=40)
    weight_sets = [engine_of(model).runner.decoder.weights for model in (first, second)]
    assert all(a.layout is b.layout for a, b in zip(*(each.matrices for each in weight_sets), strict=True))
    assert all(a.data is b.data for a, b in zip(*(each.vectors for each in weight_sets), strict=True))
    expected, logits = [first.generate(prompt, 9).token_ids for prompt in "ab"], tiny.logits(first, [1, 2])
    pairs = zip(first.stream("a", 9), second.stream("b", 9), strict=True)
    assert [list(tokens) for tokens in zip(*((*a.token_ids, *b.token_ids) for a, b in pairs), strict=True)] == expected
    first.close()
    assert (
        torch.equal(tiny.logits(second, [1, 2]), logits) and len(second.generate("a", ignore_eos=True).token_ids) == 39
    )
    with pytest.raises(SpecloomError, match="closed"):
        specloom.load(first)


def test_int8_pages_of_latent_attention_whose_values_are_part_of_its_keys(backend):
    config = tiny.config() | {"model_type": "deepseek_v3", "num_key_value_heads": 6, "first_k_dense_replace": 2}
    config |= {"kv_lora_rank": 20, "q_lora_rank": 14, "qk_rope_head_dim": 8, "qk_nope_head_dim": 10, "v_head_dim": 12}
    del config["head_dim"]
    exact, ids = specloom.from_config(config, "cpu", backend=backend), tiny.tokens(40)
    small = specloom.load(exact, kv_dtype="int8", max_batch_tokens=1)
    assert 0 < tiny.distance(tiny.logits(small, ids), tiny.logits(exact, ids)) < 0.03
