"""A difference is put down to rounding only where the reference itself is that sensitive."""

import pytest

from specloom.parity.bounds import FLOAT32_BOUND
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.trial import NOISY, Inconclusive, trial_of

# Its narrow recurrent heads give an output near zero, which their norm then magnifies.
SENSITIVE = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 5,
    "hidden_size": 72,
    "intermediate_size": 20,
    "layer_types": ["full_attention"] * 2 + ["linear_attention"] * 3,
    "linear_conv_kernel_dim": 2,
    "linear_key_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_attention_heads": 4,
    "vocab_size": 101,
    "rope_parameters": {"rope_type": "proportional", "factor": 2.0},
    "partial_rotary_factor": 0.75,
}
STEADY = SENSITIVE | {"layer_types": ["full_attention"] * 5}


def judge_a_small_difference(config, monkeypatch):
    """Without float64, as with a reference that cannot run in it."""
    space = Fuzzer.of("qwen3_5_text").space
    case = Case(config=config, backends=["reference"], lengths=[96], seed=7233)
    monkeypatch.setattr("torch.nn.Module.double", lambda _: 1 / 0)
    with trial_of(space.reference, case) as trial:
        (tokens,) = case.prompts(config["vocab_size"])
        trial._raise_if_rounding(space.spec, tokens, trial.expected(tokens) * (1 + 3 * FLOAT32_BOUND))


def test_a_sensitive_example_is_set_aside_and_a_steady_one_is_not(monkeypatch):
    judge_a_small_difference(STEADY, monkeypatch)
    with pytest.raises(Inconclusive, match=NOISY):
        judge_a_small_difference(SENSITIVE, monkeypatch)
