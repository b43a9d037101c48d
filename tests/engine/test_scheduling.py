"""However requests are cut up, interleaved or interrupted, their answers stay the same and their memory returns."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specloom
from specloom.engine.core import MAX_UNREAD, Engine
from specloom.engine.execute.runner import Runner
from specloom.engine.jobs import Generation
from specloom.engine.model import engine_of, inputs_of
from specloom.engine.sampling.sampler import Sampler, SamplingOptions
from specloom.engine.schedule.cache_manager import CacheManager, pages_at_once
from specloom.engine.schedule.scheduler import MAX_OUTPUTS, Policy, Scheduler
from specloom.engine.schedule.sequence import Sequence
from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds
from support import tiny
from support.interrupts import interrupt_in
from support.serving import PATIENCE, until

PROMPTS = [tiny.tokens(length, length) for length in (30, 3, 17, 9)]


def is_idle(model):
    engine = engine_of(model)
    with engine.held():
        return engine.stepper.scheduler.idle


def bystanders(model, monkeypatch, prompts):
    """Requests that have their first token, and go on in the same step as the next request to come."""
    engine = engine_of(model)
    jobs = [inputs_of(model).generation(prompt, SamplingOptions(max_new_tokens=24)) for prompt in prompts]
    for job in jobs:
        job.max_unread = 1
    engine.submit(jobs)
    until(lambda: engine.stats().paused == len(jobs))
    add = engine.stepper.add

    def add_and_resume(newcomer):
        for job in jobs:
            job.max_unread = None
            engine.stepper.resume(job)
        add(newcomer)

    monkeypatch.setattr(engine.stepper, "add", add_and_resume)
    return jobs


def answer_of(model, job):
    engine_of(model).wait(job)
    return tokens_of(*job.pieces)


@pytest.fixture(scope="module")
def hybrid():
    return tiny.reference("qwen3_5_text")


@pytest.fixture(scope="module")
def answers(hybrid):
    return [tiny.greedy(hybrid, prompt, 24) for prompt in PROMPTS]


class Memory:
    """Pages and slots that hold, in place of numbers, the tokens on which those would depend."""

    def __init__(self, policy):
        self.policy, self.cells, self.states = policy, {}, {NONE: ()}

    def run(self, plan):
        for group, source, target in plan.copies:
            for offset in range(PAGE_SIZE):
                self.cells[group, target, offset] = self.cells.get((group, source, offset))
        written = [slot for _, span in plan.runs for slot in (span.target_slot, *dict(span.saves).values())]
        assert len(set(written)) == len(written)
        for sequence, span in plan.runs:
            tokens, end = (*sequence.tokens, *sequence.draft), span.position + len(span.tokens)
            assert tuple(span.tokens) == tokens[span.position : end]
            self.write(span, tokens, range(span.position, end))
            if self.policy.recurrent:
                assert span.source_slot == span.target_slot or span.source_slot not in written
                assert self.states[span.source_slot] == tokens[: span.position]
                self.states |= {slot: tokens[: span.position + offset + 1] for offset, slot in span.saves}
                self.states[span.target_slot] = tokens[:end]
        for sequence, span in plan.runs:
            tokens = (*sequence.tokens, *sequence.draft)
            for group, table in span.pages.items():
                for at in range(0 if group is None else max(0, span.position - group + 1), span.position + 1):
                    found = self.cells[group, table[at // PAGE_SIZE], at % PAGE_SIZE]
                    assert found == tokens[: at + 1 + self.policy.lookahead]

    def write(self, span, tokens, positions):
        for group, table in span.pages.items():
            for at in positions:
                self.cells[group, table[at // PAGE_SIZE], at % PAGE_SIZE] = tuple(
                    tokens[: at + 1 + self.policy.lookahead]
                )


@settings(max_examples=2 * settings().max_examples)
@given(
    policy=st.builds(Policy, st.integers(1, 70), st.booleans(), st.just(True), st.integers(0, 1)),
    groups=st.sets(st.none() | st.integers(1, 40), max_size=2),
    spare_pages=st.integers(0, 12),
    slots=st.integers(1, 9),
    draw=st.integers().map(random.Random),
)
def test_every_sequence_finishes_reading_only_what_its_own_tokens_wrote(policy, groups, spare_pages, slots, draw):
    pages = {group: pages_at_once(group, 120) + spare_pages for group in groups}
    scheduler, memory, earlier = Scheduler(Bounds(2, 120, pages, slots), policy), Memory(policy), [[0] * 90]
    paused = []
    for arrivals in range(12, -200, -1):
        for _ in range(draw.choice([0, 1, 3]) if arrivals > 0 else 0):
            prompt = draw.choice(earlier)[: draw.choice([90, draw.randint(1, 90)])]
            earlier.append(prompt := prompt + draw.choices([0, 1], k=draw.choice([0, 1, 9])))
            boundaries = {len(prompt), draw.randint(1, len(prompt))}
            scheduler.add(Sequence(prompt, len(prompt) + draw.randint(1, 20), cacheable=True, boundaries=boundaries))
        for _ in range(draw.choice([1, 30])):
            if scheduler.has_work:
                simulate_step(scheduler, memory, draw)
        if scheduler.running and draw.random() < 0.1:
            scheduler.remove(draw.choice(scheduler.running))
        if scheduler.running and arrivals > 0 and draw.random() < 0.3:
            paused.append(draw.choice(scheduler.running))
            scheduler.pause(paused[-1])
        elif paused and (arrivals <= 0 or draw.random() < 0.3):
            scheduler.resume(paused.pop(0))
    assert scheduler.idle
    cache = scheduler.cache
    cache.prefixes.clear()
    assert all(pool.free == pool.size for pool in (cache.slots, *cache.pages.values()))


def simulate_step(scheduler, memory, draw):
    plan = scheduler.plan()
    assert 0 < sum(len(span.tokens) for _, span in plan.runs) <= scheduler.policy.max_batch_tokens
    memory.run(plan)
    for sequence, span in plan.runs:
        end = span.position + len(span.tokens)
        if span.outputs:
            sequence.tokens += [*sequence.draft[: draw.randint(0, 3)], draw.randint(0, 1)]
            end, sequence.draft = (
                len(sequence.tokens) - 1,
                draw.choices([0, 1], k=min(3, scheduler.draft_room(sequence))),
            )
        memory.write(span, sequence.tokens, range(span.position, end))
        scheduler.advance(sequence, span, end)
        if len(sequence.tokens) == sequence.limit:
            scheduler.remove(sequence)


def test_decoding_shares_a_step_with_a_chunk_of_prefill():
    scheduler = Scheduler(Bounds(1, 999, {None: 99}, 9), Policy(32))
    scheduler.add(first := Sequence([0] * 5))
    scheduler.advance(*scheduler.plan().runs[0], 5)
    first.tokens.append(0)
    scheduler.add(Sequence([0] * 100))
    assert [(len(span.tokens), span.outputs) for _, span in scheduler.plan().runs] == [(1, 1), (31, 0)]


def test_a_step_has_a_bounded_number_of_rows_of_logits():
    scheduler = Scheduler(Bounds(1, 999, {None: 99}, 9), Policy(1024))
    scheduler.add(Sequence([0] * 900, outputs_from=100))
    assert [(len(span.tokens), span.outputs) for _, span in scheduler.plan().runs] == [(100 + MAX_OUTPUTS, MAX_OUTPUTS)]


@pytest.mark.parametrize("budget", [1, 7, 512])
def test_answers_do_not_depend_on_the_size_of_a_step(hybrid, answers, backend, budget):
    model = specloom.load(hybrid, device="cpu", backend=backend, max_batch_tokens=budget)
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert is_idle(model)


def test_sequences_that_lose_their_pages_are_recomputed(hybrid, answers, monkeypatch):
    preempted = []
    preempt = Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda self, s: (preempted.append(s.computed), preempt(self, s)))
    model = tiny.cramped(specloom.load(hybrid, device="cpu"), 56_000)
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert any(preempted) and is_idle(model)
    with pytest.raises(specloom.SpecloomError, match=r"has 150 tokens, but the memory budget holds \d+"):
        model.stream([1] * 150)


def test_a_stream_that_is_closed_or_dropped_frees_its_memory(llama):
    engine = engine_of(llama)
    closed, dropped, unstarted = (llama.stream("a", ignore_eos=True) for _ in range(3))
    next(closed), next(dropped)
    until(lambda: engine.stats().paused == 2)
    assert engine.stats().slots.used == 2
    closed.close()
    with engine.held():
        assert engine.stats().slots.used == 1
    del dropped, unstarted
    assert is_idle(llama)


def test_a_stream_that_nobody_reads_pauses_and_then_goes_on(hybrid, answers):
    model = specloom.load(hybrid, device="cpu")
    engine = engine_of(model)
    stream = model.stream(PROMPTS[0], 24)
    first = next(stream)
    until(lambda: engine.stats().paused == 1)
    ahead = engine.stats().generated
    assert ahead <= 1 + MAX_UNREAD
    assert model.generate(PROMPTS[1], 24).token_ids == answers[1]
    assert engine.stats().generated == ahead + 24
    assert tokens_of(first, *stream) == answers[0]
    assert is_idle(model)


def test_paused_streams_give_their_memory_to_other_requests(hybrid, answers):
    model = tiny.cramped(specloom.load(hybrid, device="cpu", prefix_cache=False), 56_000)
    engine = engine_of(model)
    streams = [model.stream(prompt, 24) for prompt in PROMPTS * 2]
    firsts = [next(stream) for stream in streams]
    until(lambda: engine.stats().paused == len(streams))
    assert engine.stats().slots.used < len(streams)
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert [tokens_of(first, *stream) for first, stream in zip(firsts, streams, strict=True)] == answers * 2
    assert is_idle(model)


def test_threads_share_one_model(hybrid, answers, backend):
    model = specloom.load(hybrid, device="cpu", backend=backend, max_batch_tokens=16)

    def ask(index):
        if index % 3 == 0:
            tiny.assert_same(tiny.logits(model, PROMPTS[index % 4]), tiny.logits(hybrid, PROMPTS[index % 4]))
        return [token for piece in model.stream(PROMPTS[index % 4], 24) for token in piece.token_ids]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == answers * 2
    assert is_idle(model)


def test_the_requests_of_several_threads_share_steps_on_one_thread(hybrid, answers, monkeypatch):
    model = specloom.load(hybrid, device="cpu")
    run = Runner.run
    submit = Engine.submit
    asked = threading.Semaphore(0)
    steps = []

    def watched(self, spans, taps):
        if not steps:  # the first step lasts until all have asked
            assert all(asked.acquire(timeout=PATIENCE) for _ in PROMPTS)
        steps.append((threading.get_ident(), len(spans)))
        return run(self, spans, taps)

    monkeypatch.setattr(Runner, "run", watched)
    monkeypatch.setattr(Engine, "submit", lambda *arguments: submit(*arguments) or asked.release())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, 24).token_ids, PROMPTS)) == answers
    assert is_idle(model) and len(steps) <= 25 and len({thread for thread, _ in steps}) == 1


def tokens_of(*pieces):
    return [token for piece in pieces for token in piece.token_ids]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Runner, "run"),
        (CacheManager, "_take"),
        (CacheManager, "_store"),
        (CacheManager, "_release"),
        (Sampler, "accept"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_ctrl_c_at_any_point_stops_only_its_own_call(hybrid, answers, monkeypatch, owner, name):
    model = specloom.load(hybrid, device="cpu")
    (bystander,) = bystanders(model, monkeypatch, PROMPTS[:1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in(patch, model, owner, name)
        model.generate(PROMPTS[1], 9)
    assert answer_of(model, bystander) == answers[0]
    assert is_idle(model) and model.generate(PROMPTS[1], 24).token_ids == answers[1]


def test_ctrl_c_abandons_a_step_that_nobody_else_wants(hybrid, answers, monkeypatch):
    model = specloom.load(hybrid, device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in(patch, model, Runner, "run", before=True)
        model.generate(PROMPTS[1], 9)
    assert is_idle(model)
    assert engine_of(model).stats().steps == 0
    assert model.generate(PROMPTS[1], 24).token_ids == answers[1]


@pytest.mark.parametrize("speculate", [0, 2])
def test_a_request_that_breaks_every_step_that_it_joins_fails_alone(hybrid, answers, monkeypatch, speculate):
    model, run = specloom.load(hybrid, device="cpu", speculate=speculate), Runner.run

    def poisoned(self, spans, taps):
        result = run(self, spans, taps)
        if any(list(span.tokens[:3]) == [262] * 3 for span in spans):
            raise RuntimeError("poison")
        return result

    monkeypatch.setattr(Runner, "run", poisoned)
    others = bystanders(model, monkeypatch, PROMPTS[:2])
    with pytest.raises(RuntimeError, match="poison"):
        next(model.stream([262] * 5))
    assert [answer_of(model, job) for job in others] == answers[:2]
    assert is_idle(model)


def test_a_step_that_fails_once_harms_nobody(hybrid, answers, monkeypatch):
    model, run, steps = specloom.load(hybrid, device="cpu"), Runner.run, iter(range(999))

    def flaky(self, spans, taps):
        result = run(self, spans, taps)
        if next(steps) == 5:
            raise MemoryError
        return result

    monkeypatch.setattr(Runner, "run", flaky)
    assert [done.token_ids for done in model.generate_batch(PROMPTS, 24)] == answers
    assert is_idle(model)


@pytest.mark.parametrize(("owner", "name", "spared"), [(Generation, "consume", True), (Scheduler, "advance", False)])
def test_a_fault_outside_the_forward_leaves_the_model_usable(hybrid, answers, monkeypatch, owner, name, spared):
    model, original = specloom.load(hybrid, device="cpu"), getattr(owner, name)
    (bystander,) = bystanders(model, monkeypatch, PROMPTS[:1])

    def faulty(self, *arguments):
        if getattr(self, "sequence", arguments[0]).tokens[:3] == PROMPTS[1]:
            raise ZeroDivisionError
        return original(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, name, faulty)
        model.generate(PROMPTS[1], 24)
    if spared:
        assert answer_of(model, bystander) == answers[0]
    assert is_idle(model) and model.generate(PROMPTS[1], 24).token_ids == answers[1]


def test_cancelling_wakes_a_thread_that_waits(llama):
    engine, job = engine_of(llama), inputs_of(llama).generation("a", SamplingOptions())
    with engine.held():
        engine.submit([job])
        engine.cancel([job])
    with pytest.raises(specloom.SpecloomError, match="cancelled"):
        engine.wait(job)
