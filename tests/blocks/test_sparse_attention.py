"""Paths of latent and sparse attention that the fuzzer's small models seldom take, against transformers."""

import pytest
import torch

import specloom
from specloom.blocks.attention import latent, select
from specloom.engine.jobs import ForwardJob
from specloom.engine.model import engine_of
from specloom.errors import ConfigError
from specloom.kernels import ops
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.routing import closest_choices
from specloom.parity.fuzz.trial import Trial
from specloom.parity.reference import stock_reference
from support import tiny

LATENT = {
    "vocab_size": 256,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 33,
    "q_lora_rank": 11,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "max_position_embeddings": 256,
}
INDEXED = LATENT | {"model_type": "deepseek_v32", "index_topk": 7, "index_n_heads": 19, "index_head_dim": 10}


def trial_of(config, folder):
    return Trial(stock_reference(config["model_type"]), Case(config=config, backends=("reference",)), folder)


def last_step(model, kind):
    return [op for op in engine_of(model).runner.latest_ops() if isinstance(op, kind)]


def test_a_long_run_expands_a_few_heads_at_a_time(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(latent, "MOST_EXPANDED", 2 * 1024 * (5 + 4 + 6) * 4)  # two heads, in the shortest table
    ids = tiny.tokens(180)
    expected = trial_of(LATENT | {"model_type": "deepseek_v3"}, tmp_path).expected(ids)
    model = specloom.load(tmp_path, "float32", "cpu", backend)
    job = ForwardJob(ids, frozenset(), [140, 141])  # plain, absorbed, and plain over the earlier pages
    engine_of(model).run([job])
    tiny.assert_same(job.logits, expected)
    assert [op.keys.shape[1] for op in last_step(model, ops.ExpandPages)] == [2, 1, 2, 1]


def test_a_long_context_is_scored_a_few_rows_at_a_time(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(select, "MOST_SCORES", 32 * 1024)
    ids = tiny.tokens(70)
    expected = trial_of(INDEXED, tmp_path).expected(ids)
    model = specloom.load(tmp_path, "float32", "cpu", backend)
    tiny.assert_same(tiny.logits(model, ids), expected)
    assert [len(op.q) for op in last_step(model, ops.ScorePages)] == [32, 32, 6] * 2


def test_only_rows_past_the_budget_can_have_a_near_tie(tmp_path):
    trial_of(INDEXED, tmp_path)
    gaps = closest_choices(specloom.load(tmp_path, "float32", "cpu", "reference"), tiny.tokens(20))
    assert (gaps[:7] == torch.inf).all()
    assert ((gaps[7:] > 0) & (gaps[7:] <= 2)).all()


def test_a_layer_cannot_reuse_a_choice_that_none_has_made():
    with pytest.raises(ConfigError, match=r"indexer_types.*no earlier block provides"):
        specloom.from_config(INDEXED | {"model_type": "glm_moe_dsa", "indexer_types": ["shared", "full"]})
