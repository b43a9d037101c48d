"""Every shipped spec against transformers, on both backends."""

import statistics
import zlib

import pytest
import transformers

import specloom
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.steering import Steering
from specloom.parity.fuzz.trial import run_case
from specloom.registry.discovery import SHIPPED
from support.depth import DEEP

MOST_USED = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.mark.parametrize("model_type", [name for name in specloom.architectures() if name != "qwen"])
def test_fuzz(model_type, monkeypatch):
    """Steering to every branch is most of the cost, so the quick profile does that for a fixed third of the types."""
    if not (DEEP or model_type in MOST_USED or zlib.crc32(model_type.encode()) % 3 == 0):
        monkeypatch.setattr(Steering, "next_example", lambda _: None)
    assert model_type in transformers.CONFIG_MAPPING, "a type that transformers lacks needs a test of its own"
    examples = 200 if DEEP else 12 if model_type in MOST_USED else 3
    report = specloom.fuzz(model_type, examples=examples)
    report.assert_passed()
    assert report.compared >= examples
    assert [name for name, branch in report.unreached.items() if not branch.declared] == []


def test_specs_are_short_without_being_crammed():
    texts = [path.read_text().splitlines() for path in SHIPPED.glob("*.yaml")]
    assert statistics.median(map(len, texts)) <= 40
    assert max(len(line) for text in texts for line in text) <= 120


@pytest.mark.parametrize("model_type", ["cohere2_moe", "cohere2", "llama"])
def test_a_rotary_share_outside_the_rotary_settings_counts_where_it_does_in_transformers(model_type):
    config = {"model_type": model_type, "num_hidden_layers": 1, "vocab_size": 37, "hidden_size": 16}
    config |= {"num_attention_heads": 2, "head_dim": 8, "intermediate_size": 20, "partial_rotary_factor": 0.5}
    config |= {"rope_parameters": {"rope_type": "proportional", "rope_theta": 100.0}}
    space = Fuzzer.of(model_type).space
    case = Case(config=config, backends=["reference"], lengths=[9], seed=0)
    assert run_case(space.spec, space.reference, case) is None


def test_a_rotary_share_at_the_top_reaches_settings_that_are_kept_by_kind():
    config = {"model_type": "ergo", "num_hidden_layers": 1, "vocab_size": 37, "hidden_size": 24}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "mlp_layer_types": ["sparse"], "num_experts": 4}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 20, "shared_intermediate_size": 20}
    config |= {"rope_theta": 100.0, "rope_scaling": {"type": "proportional"}, "partial_rotary_factor": 0.5}
    space = Fuzzer.of("ergo").space
    case = Case(config=config, backends=["reference"], lengths=[9], seed=0)
    assert run_case(space.spec, space.reference, case) is None
