"""Whatever else the engine is doing, a request gets the tokens that it gets alone and cold."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import specloom
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.schedule.cache_manager import CacheManager
from specloom.parity.fuzz.serving import ScheduleDriver, serving_mismatch
from support import tiny

SLIDING = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + i for i in range(8)],
}
MODELS = {
    "attention": tiny.config("llama"),
    "sliding": tiny.config("qwen3", sliding_window=18, **SLIDING),
    "hybrid": tiny.config("qwen3_5_text"),
    "two rotary regimes": tiny.config("llama", rope_scaling=LONG_ROPE),
}


def machine(cold, totals):
    class Serving(RuleBasedStateMachine):
        @initialize(
            spare_pages=st.sampled_from([0, 2, 5, 20]),
            slots=st.sampled_from([9, 1, 2, 4]),
            max_batch_tokens=st.sampled_from([16, 1, 2, 5, 64]),
            speculate=st.sampled_from([0, 1, 4]),
            prefix_cache=st.sampled_from([True, True, True, False]),
            seed=st.integers(0, 99),
        )
        def start(self, **options):
            self.driver = ScheduleDriver(cold, **options)

        @rule(length=st.integers(1, 50), seed=st.integers(0, 3), count=st.integers(1, 20))
        def submit(self, length, seed, count):
            self.driver.submit(tiny.tokens(50, seed)[:length], count)

        @precondition(lambda self: self.driver.histories)
        @rule(data=st.data(), dropped=st.sampled_from([0, 0, 1, 7]), added=st.integers(0, 9), count=st.integers(1, 12))
        def follow_up(self, data, dropped, added, count):
            earlier = data.draw(st.sampled_from(self.driver.histories))
            self.driver.submit(earlier[: max(1, len(earlier) - dropped)] + tiny.tokens(added, count), count)

        @precondition(lambda self: self.driver.expected)
        @rule(data=st.data())
        def cancel(self, data):
            self.driver.cancel(data.draw(st.sampled_from(list(self.driver.expected))))

        @precondition(lambda self: self.driver.expected)
        @rule(count=st.sampled_from([1, 3, 20]))
        def step(self, count):
            for _ in range(count):
                self.driver.step()

        def teardown(self):
            if driver := getattr(self, "driver", None):
                driver.finish()
                counts = driver.engine.stepper.counts
                totals.update(requests=len(driver.histories) // 2, near_ties=driver.near_ties)
                totals.update(cached=driver.cached_tokens, accepted=counts.accepted)
                totals.update(rejected=counts.guessed - counts.accepted)

    return Serving


@pytest.mark.parametrize("name", MODELS)
def test_any_schedule(name):
    cold, totals = specloom.from_config(MODELS[name], "cpu", prefix_cache=False), Counter()
    run_state_machine_as_test(
        machine(cold, totals), settings=settings(max_examples=settings().max_examples * 3 // 5, stateful_step_count=16)
    )
    assert totals["cached"] and totals["accepted"] and totals["rejected"], totals
    assert totals["near_ties"] <= totals["requests"] / 20, totals


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    tiny.saved(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_next")
    return folder


def test_the_fuzzers_check_passes(hybrid_folder, backend):
    assert [serving_mismatch(hybrid_folder, None, backend, seed) for seed in range(2)] == [None] * 2


def no_rollback(monkeypatch):
    advance = CacheManager.advance

    def keep_the_last_state(self, sequence, span, end):
        self.slots.release(sequence.saved.pop(end, -1) if end >= span.position + 1 and span.outputs > 1 else -1)
        advance(self, sequence, span, end)

    monkeypatch.setattr(CacheManager, "advance", keep_the_last_state)


FAULTS = {
    "no rollback": no_rollback,
    "no copy of a shared page": lambda monkeypatch: monkeypatch.setattr(KVCache, "copy", lambda *_: None),
    "a leak": lambda monkeypatch: monkeypatch.setattr(CacheManager, "_release", lambda *_: None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fuzzers_check_finds_planted_faults(hybrid_folder, monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    assert any(serving_mismatch(hybrid_folder, None, "auto", seed) for seed in range(12))
