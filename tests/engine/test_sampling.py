from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import specloom
from specloom.engine.execute.placement import choose_backend
from specloom.engine.jobs import Completion
from specloom.engine.model import engine_of, inputs_of
from specloom.engine.sampling.draws import Draw, Drawer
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


@pytest.fixture
def drawer(backend):
    device = torch.device("cpu")
    return Drawer(choose_backend(backend, device), device)


def next_token(drawer, sampler, logits):
    (token,) = drawer.tokens(logits[None], [sampler.next_draw(0, len(logits), None)])
    return sampler.accept(token)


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
def test_draws_follow_transformers_distribution(options, drawer):
    scores = LOGITS[None].clone()
    for name, processor in PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([PROMPT]), scores)
    expected = scores[0].softmax(0)
    draw = Sampler(SamplingOptions(**options), PROMPT).next_draw(0, len(LOGITS), None)
    # Evenly spread numbers give each token its share to within one draw.
    draws = [replace(draw, settings=(*draw.settings[:3], (index + 0.5) / 400)) for index in range(400)]
    counts = Counter(drawer.tokens(LOGITS[None], draws))
    assert [counts[token] / 400 for token in range(9)] == pytest.approx(expected.tolist(), abs=1.01 / 400)
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0, 0]),  # it alone counts the prompt
        ({"logit_bias": {2: 4, 7: 9}, "frequency_penalty": 1.2}, [2, 2, 0, 2, 1]),
    ],
)
def test_penalties(options, expected, drawer):
    sampler, logits = Sampler(SamplingOptions(**options), [0]), torch.tensor([3.0, 2.0, 0.5])
    assert [next_token(drawer, sampler, logits) for _ in expected] == expected
    assert logits.tolist() == [3.0, 2.0, 0.5]


def test_top_k_keeps_every_token_that_ties_at_the_cut(drawer):
    sampler = Sampler(SamplingOptions(temperature=1, top_k=2, seed=0), [0])
    assert {next_token(drawer, sampler, torch.tensor([0.9, 1.0, 1.1, 1.0])) for _ in range(60)} == {1, 2, 3}


def test_a_kept_launch_keeps_nothing_of_earlier_draws(drawer):
    logits = LOGITS[None].clone()

    def likeliest(banned, allowed=None):
        adjustments = np.array([(-9.0, 1.0, 0.0)] * len(banned), np.float32).reshape(-1, 3)
        mask = None if allowed is None else np.array([sum(1 << token for token in allowed)], np.int32)
        return Draw(0, (0.0, 1.0, 0.0, 0.5), 0, np.array(banned, np.int32), adjustments, mask)

    assert drawer.tokens(logits, [likeliest([1, 5, 3]), likeliest([], [2, 4])]) == [7, 4]
    assert drawer.tokens(logits, [likeliest([], [0, 8]), likeliest([1, 5])]) == [8, 3]
    logits[0, 6] = 3
    assert drawer.tokens(logits, [likeliest([], [0, 8]), likeliest([1, 5])]) == [8, 6]
    assert drawer.tokens(-logits, [likeliest([], [0, 8]), likeliest([1, 5])]) == [0, 2]


def test_greedy_decoding_takes_the_first_of_equal_logits(drawer):
    logits = torch.zeros(3001).index_fill(0, torch.tensor([2050, 3000]), 1)
    assert next_token(drawer, Sampler(SamplingOptions(temperature=0), PROMPT), logits) == 2050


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


def test_a_seeded_answer_does_not_depend_on_its_neighbours(llama):
    own = {"max_new_tokens": 12, "temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5, "seed": 3}
    others = [{"max_new_tokens": 5, "min_tokens": 5, "logit_bias": {9: 3}}, {"max_new_tokens": 9, "top_k": 2}]
    inputs = inputs_of(llama)
    jobs = [inputs.generation([5, 6], inputs.options(options)) for options in (others[0], own, others[1])]
    engine_of(llama).run(jobs)
    assert Completion.of(jobs[1].pieces).token_ids == llama.generate([5, 6], **own).token_ids


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_text_that_is_written_a_step_later_is_the_same(llama, family):
    """As on a GPU. A stop string is then found when the next step has already run."""
    model = specloom.from_config(tiny.config(family, vocab_size=len(llama.tokenizer)), "cpu")
    model.tokenizer = llama.tokenizer
    prompt = tiny.tokens(30)
    options = {"max_new_tokens": 20, "logit_bias": dict.fromkeys(model.tokenizer.encode("abcdefgh"), 50), "logprobs": 1}
    options |= {"temperature": 5, "seed": 0}
    text = model.generate(prompt, **options).text

    def answers():
        streams = [list(model.stream(prompt, stop=stop, **options)) for stop in ([], [text[7:11]])]
        return [[(piece.text, piece.token_ids, piece.finish_reason) for piece in pieces] for pieces in streams]

    expected = answers()
    assert [pieces[-1][2] for pieces in expected] == ["length", "stop"]
    stepper = engine_of(model).stepper
    before = stepper.counts.steps
    stepper.writes_later = True
    assert answers() == expected
    assert stepper.counts.steps - before == sum(map(len, expected)) + 1
