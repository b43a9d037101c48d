"""Longrope changes every position's rotation once a sequence outgrows the original context."""

import pytest

import specloom
from specloom.parity.reference import stock_reference
from support import tiny

THRESHOLD, NEW_TOKENS = 24, 16
CONFIG = {
    **tiny.config(),
    "model_type": "phi3",
    "head_dim": 6,
    "pad_token_id": None,
    "original_max_position_embeddings": THRESHOLD,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [7.0, 11.0, 30.0]},
}
CROSSING, SHORT = tiny.tokens(THRESHOLD - 6), tiny.tokens(3, seed=1)


@pytest.fixture(scope="module")
def reference():
    return stock_reference("phi3").build(CONFIG, seed=0)


@pytest.fixture
def model(reference, backend, tmp_path):
    reference.save_pretrained(tmp_path)
    tiny.write_json(tmp_path / "config.json", CONFIG)
    with specloom.load(tmp_path, device="cpu", backend=backend) as loaded:
        yield loaded


def test_the_regime_decides_these_tokens(reference):
    scaling = CONFIG["rope_scaling"] | {"long_factor": CONFIG["rope_scaling"]["short_factor"]}
    unchanging = stock_reference("phi3").build(CONFIG | {"rope_scaling": scaling}, seed=0)
    assert tiny.greedy(unchanging, CROSSING, NEW_TOKENS) != tiny.greedy(reference, CROSSING, NEW_TOKENS)


@pytest.mark.parametrize("length", [len(CROSSING), THRESHOLD, THRESHOLD + 1])
def test_each_token_is_that_of_a_pass_over_the_whole_sequence(model, reference, length):
    prompt = tiny.tokens(length)
    done = model.generate(prompt, NEW_TOKENS, 0, ignore_eos=True)
    assert done.token_ids == tiny.greedy(reference, prompt, NEW_TOKENS)


@pytest.mark.parametrize("prompts", [[CROSSING, SHORT], [SHORT, CROSSING]])
def test_a_short_sequence_keeps_its_own_regime_in_a_batch(model, reference, prompts):
    done = model.generate_batch(prompts, NEW_TOKENS, 0, ignore_eos=True)
    assert [one.token_ids for one in done] == [tiny.greedy(reference, prompt, NEW_TOKENS) for prompt in prompts]
