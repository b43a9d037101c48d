from collections import Counter

import pytest
import torch
import transformers

import specloom
from specloom.engine.sampling.sampler import Sampler, SamplingOptions
from support import tiny

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, -0.2, 1.7, -2.5, 0.8, 0.6])
PROMPT = [1, 4, 1]
PROCESSORS = {  # in the order in which transformers applies them
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 1e-30},
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 1.0, "top_k": 50},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.5, "min_p": 0.4},
        {"temperature": 1.0, "repetition_penalty": 2.5},
        {"temperature": 1.3, "top_k": 6, "top_p": 0.93, "min_p": 0.2, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(options, monkeypatch):
    scores = LOGITS[None].clone()
    for name, processor in PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([PROMPT]), scores)
    expected, draws, counts = scores[0].softmax(0), 400, Counter()
    for index in range(draws):
        sampler = Sampler(SamplingOptions(**options), PROMPT)
        # Evenly spread numbers give each token its share to within one draw.
        monkeypatch.setattr(sampler._random, "random", lambda index=index: (index + 0.5) / draws)
        counts[sampler.draw(LOGITS)] += 1
    assert [counts[token] / draws for token in range(9)] == pytest.approx(expected.tolist(), abs=1.01 / draws)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # it alone counts the prompt
    ],
)
def test_penalties(options, expected):
    sampler, logits = Sampler(SamplingOptions(**options), [0]), torch.tensor([3.0, 2.0, 0.5])
    assert [sampler.draw(logits) for _ in expected] == expected
    assert logits.tolist() == [3.0, 2.0, 0.5]


def test_top_k_keeps_every_token_that_ties_at_the_cut():
    sampler = Sampler(SamplingOptions(temperature=1, top_k=2, seed=0), [0])
    assert {sampler.draw(torch.tensor([0.9, 1.0, 1.1, 1.0])) for _ in range(60)} == {1, 2, 3}


def test_seeds(llama):
    def answer(seed):
        return tuple(llama.generate("a", 12, 1.0, seed=seed, ignore_eos=True).token_ids)

    state = torch.get_rng_state()
    assert answer(0) == answer(0)
    assert len({answer(seed) for seed in (0, 1, -1, 2**70, None, None)}) == 6
    assert torch.equal(torch.get_rng_state(), state)


def test_the_checkpoints_defaults_apply_until_overridden(llama_folder, llama):
    settings = {"temperature": 1.4, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 14}
    tiny.edit_json(llama_folder / "generation_config.json", do_sample=True, **settings)
    model = specloom.load(llama_folder, device="cpu")
    assert model.generate("a", seed=1) == llama.generate("a", seed=1, **settings)
    assert model.generate("a", 5, 0, repetition_penalty=1) == llama.generate("a", 5)
    tiny.edit_json(llama_folder / "generation_config.json", do_sample=False)
    assert specloom.load(llama_folder, device="cpu").generate("a") == llama.generate("a", 14, repetition_penalty=1.2)


@pytest.mark.parametrize(("spread", "options"), [(6, {"top_p": 0.999}), (6, {"top_k": 500}), (1, {"top_p": 0.3})])
def test_a_large_vocabulary_is_never_sorted_whole(spread, options, monkeypatch):
    logits = torch.randn(20_000, generator=torch.Generator().manual_seed(0)) * spread
    if "top_k" in options:
        logits[100:] = -torch.inf  # as a grammar leaves them
    weights, order = logits.double().softmax(0).sort(descending=True)
    weights = weights[weights.cumsum(0) - weights < options.get("top_p", 1)]
    expected = order[torch.searchsorted(weights.cumsum(0), weights.sum() * (1 - 1e-3))]
    sizes, sort, topk = [], torch.Tensor.sort, torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "sort", lambda x, **rest: sizes.append(len(x)) or sort(x, **rest))
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, count: sizes.append(count) or topk(x, count))
    sampler = Sampler(SamplingOptions(temperature=1, **options), [0])
    monkeypatch.setattr(sampler._random, "random", lambda: 1e-3)
    assert sampler.draw(logits) == expected and 64 < max(sizes) < 5000
