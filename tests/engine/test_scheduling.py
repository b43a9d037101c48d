"""However requests are cut up, interleaved or interrupted, their answers stay the same and their memory returns."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specloom
from specloom.engine import loading
from specloom.engine.cache import allocate_cache
from specloom.engine.runner import Runner
from specloom.engine.scheduler import Scheduler, Sequence
from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds
from support import tiny

PROMPTS = [tiny.tokens(length, length) for length in (30, 3, 17, 9)]


def is_idle(scheduler):
    pools = [scheduler.slots, *scheduler.pages.values()]
    return not scheduler.running and not scheduler.waiting and all(pool.free == pool.size for pool in pools)


@pytest.fixture(scope="module")
def hybrid():
    return tiny.reference("qwen3_5_text")


@pytest.fixture(scope="module")
def answers(hybrid):
    return [tiny.greedy(hybrid, prompt, 24) for prompt in PROMPTS]


@given(
    requests=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 30)), min_size=1, max_size=8),
    pages=st.integers(5, 12),
    slots=st.integers(1, 5),
    budget=st.integers(1, 70),
    window=st.integers(1, 40),
)
def test_every_sequence_finishes_reading_only_what_it_wrote(requests, pages, slots, budget, window):
    scheduler = Scheduler(Bounds(1, 80, {None: pages, window: pages}, slots), budget)
    ends = {Sequence([0] * prompt): prompt + new for prompt, new in requests}
    for sequence in ends:
        scheduler.add(sequence)
    memory, states = {}, {}
    while ends:
        batch = scheduler.plan()
        assert 0 < sum(len(span.tokens) for _, span in batch) <= budget
        for sequence, span in batch:
            end = span.position + len(span.tokens)
            for group, table in span.pages.items():
                for at in range(span.position, end):
                    memory[group, table[at // PAGE_SIZE], at % PAGE_SIZE] = sequence, at
                for at in range(0 if group is None else max(0, span.position - group + 1), end):
                    assert memory[group, table[at // PAGE_SIZE], at % PAGE_SIZE] == (sequence, at)
            assert states[span.source_slot] == (sequence, span.position) if span.position else span.source_slot == NONE
            states[span.target_slot] = sequence, end
        for sequence, span in batch:
            scheduler.advance(sequence, span)
            sequence.tokens += [0] * span.outputs
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                del ends[sequence]
    assert is_idle(scheduler)


@pytest.mark.parametrize("budget", [1, 7, 512])
def test_answers_do_not_depend_on_the_size_of_a_step(hybrid, answers, backend, budget):
    model = specloom.load(hybrid, device="cpu", backend=backend, max_batch_tokens=budget)
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert is_idle(model._engine.scheduler)


def test_sequences_that_lose_their_pages_are_recomputed(hybrid, answers, monkeypatch):
    restarted, restart = [], Scheduler.restart
    monkeypatch.setattr(Scheduler, "restart", lambda self, s: (restarted.append(s.computed), restart(self, s)))
    monkeypatch.setattr(loading, "allocate_cache", lambda *arguments: allocate_cache(*arguments[:3], 56_000))
    model = specloom.load(hybrid, device="cpu")
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert any(restarted) and is_idle(model._engine.scheduler)
    with pytest.raises(specloom.SpecloomError, match="free memory holds"):
        model.generate([1] * 150)


def test_a_stream_that_is_closed_or_dropped_frees_its_memory(llama):
    scheduler = llama._engine.scheduler
    closed, dropped, unstarted = (llama.stream("a", ignore_eos=True) for _ in range(3))
    next(closed), next(dropped)
    assert len(scheduler.running) == 2
    closed.close()
    assert len(scheduler.running) == 1
    del dropped, unstarted
    assert is_idle(scheduler)


def test_threads_share_one_model(hybrid, answers, backend):
    model = specloom.load(hybrid, device="cpu", backend=backend, max_batch_tokens=16)

    def ask(index):
        if index % 3 == 0:
            tiny.assert_same(tiny.logits(model, PROMPTS[index % 4]), tiny.logits(hybrid, PROMPTS[index % 4]))
        return [token for piece in model.stream(PROMPTS[index % 4], 24) for token in piece.token_ids]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == answers * 2
    assert is_idle(model._engine.scheduler)


def test_an_interrupted_step_does_not_harm_other_requests(hybrid, answers, monkeypatch):
    model, run = specloom.load(hybrid, device="cpu"), Runner.run
    bystander = model.stream(PROMPTS[0], 24)
    first = next(bystander)

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", interrupted)
        model.generate(PROMPTS[1], 24)
    assert [token for piece in (first, *bystander) for token in piece.token_ids] == answers[0]
    assert is_idle(model._engine.scheduler)
