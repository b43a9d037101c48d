"""Steps replayed as graphs against the same steps run one launch at a time.

Without a GPU, a stand-in captures each launch by keeping it. Padding, filler rows and the keeping of recordings are
then as on a GPU; only CUDA's own part goes untested.
"""

import gc
import random

import pytest
import torch

import specloom
from specloom.engine.execute.cuda_graphs import BUCKETS, LONGEST_RUN, Capturer, graph_shape
from specloom.engine.execute.runner import KEPT_GRAPHS
from specloom.engine.model import engine_of
from specloom.engine.schedule.scheduler import Policy, Scheduler
from specloom.engine.schedule.sequence import Sequence
from specloom.kernels.batch import Bounds, Shape, Span
from specloom.parity.fuzz.serving import serving_mismatch
from support import tiny
from support.gpu import DEVICE, KeepingCapturer, needs_gpu

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}


class Counted:
    def __init__(self, capturer):
        self.capturer, self.on_own_stream, self.captures, self.replays = capturer, capturer.on_own_stream, 0, 0

    def capture(self, launch):
        self.captures += 1
        replay = self.capturer.capture(launch)

        def counted():
            self.replays += 1
            replay()

        return counted


def model_of(cuda_graphs, family="qwen3_5_moe_text", **options):
    config = tiny.config(family, **SMALL, **{"mtp_num_hidden_layers": 1} if family == "qwen3_5_text" else {})
    model = specloom.from_config(config, DEVICE, backend="triton", cuda_graphs=cuda_graphs, memory="64MiB", **options)
    runner = engine_of(model).runner
    assert (runner.capturer is not None) == (cuda_graphs and DEVICE.type == "cuda")
    if cuda_graphs:
        runner.capturer = Counted(runner.capturer or KeepingCapturer())
    return model, runner


def spans_of(count, length=1, position=0, outputs=None):
    """Each has page and slot 2i + 1, and saves its first row in the slot after. Page and slot 0 are no one's."""
    outputs = length if outputs is None else outputs
    return [
        Span(
            tiny.tokens(length, seed=i + position),
            position,
            position + length,
            {None: [2 * i + 1]},
            2 * i + 1 if position else -1,
            2 * i + 1,
            [(0, 2 * i + 2)],
            outputs,
        )
        for i in range(count)
    ]


def test_each_count_of_sequences_takes_the_least_bucket_that_holds_it():
    for count in range(1, 257):
        size = min(size for size in BUCKETS if size >= count)
        assert graph_shape(spans_of(count), 1024, 4096) == Shape(size, size, size, 64)
        assert graph_shape(spans_of(count, 4), 1024, 4096) == Shape(4 * size, size, 4 * size, 64)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        (spans_of(1, 1024, outputs=0), Shape(1024, 1, 0, 64)),
        (spans_of(1, 70, outputs=1), Shape(128, 2, 1, 64)),
        (spans_of(1, LONGEST_RUN + 1), Shape(32, 2, 24, 64)),
        (spans_of(1, 1) + spans_of(1, 3), Shape(16, 4, 4, 64)),
        (spans_of(32) + spans_of(1, 992, outputs=0), Shape(1056, 48, 32, 64)),
    ],
    ids=["chunk", "prompt", "scored", "ragged", "full"],
)
def test_other_steps_are_padded_too(spans, expected):
    assert graph_shape(spans, 1024, 4096) == expected


@pytest.mark.parametrize("users", [32, 128])
def test_a_busy_server_replays_nearly_every_step(users):
    """300 requests through the real scheduler, with prompts of 200 to 2,000 tokens and answers of 100 to 400."""
    draw = random.Random(0)
    scheduler = Scheduler(Bounds(10, 4096, {None: 2**15}, 256), Policy(1024))
    lengths = [(draw.randint(200, 2000), draw.randint(100, 400)) for _ in range(300)]
    shapes = []
    real = 0
    while lengths or scheduler.has_work:
        while lengths and len(scheduler.running) + len(scheduler.waiting) < users:
            prompt, answer = lengths.pop()
            scheduler.add(Sequence([0] * prompt, prompt + answer))
        plan = scheduler.plan()
        shapes.append(graph_shape([span for _, span in plan.runs], 1024, 4096))
        real += plan.tokens
        for sequence, span in plan.runs:
            sequence.tokens += [0] * span.outputs
            scheduler.advance(sequence, span, span.position + len(span.tokens))
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence)
    assert len(set(shapes)) < min(KEPT_GRAPHS, len(shapes) / 10)
    assert sum(shape.tokens for shape in shapes) < 1.1 * real


def test_fillers_beside_prompts_change_no_answer():
    prompts = [tiny.tokens(length, seed=length) for length in (5, 23, 2)]
    (graphed, runner), (eager, _) = (model_of(wanted, "qwen3_5_text", max_batch_tokens=20) for wanted in (True, False))
    ours, theirs = (model.generate_batch(prompts, 2, logprobs=0) for model in (graphed, eager))
    for padded, plain in zip(ours, theirs, strict=True):
        assert padded.token_ids == plain.token_ids
        assert padded.logprobs[-1].logprob == pytest.approx(plain.logprobs[-1].logprob, abs=1e-4)
    assert runner.capturer.captures >= 2


@pytest.mark.parametrize("length", [1, 3], ids=["decode", "verification"])
def test_filler_rows_change_no_result_and_no_memory(length):
    outcomes = []
    for cuda_graphs in (True, False):
        _, runner = model_of(cuda_graphs)
        memory = [array.data for array in runner.decoder.cache_layout.arrays]
        for tensor in memory:
            tensor.fill_(torch.nan)
        # The bucket is first full, so that the filler's row holds what a sequence left there.
        steps = [spans_of(4, length), spans_of(3, length, length), spans_of(3, length, 2 * length)]
        outcomes.append([runner.run(spans).logits.clone() for spans in steps] + memory)
        if cuda_graphs:
            assert (runner.capturer.captures, runner.capturer.replays) == (1, 2)
            assert all(logits.isfinite().all() for logits in outcomes[0][:3])
    for graphed, eager in zip(*outcomes, strict=True):
        torch.testing.assert_close(graphed, eager, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("speculate", [0, 2])
def test_graphs_generate_what_single_launches_do(speculate):
    prompts = [[7, 8, 7, 8, 7], tiny.tokens(2), tiny.tokens(4, seed=1)]
    (graphed, runner), (eager, _) = (model_of(wanted, "qwen3", speculate=speculate) for wanted in (True, False))
    ours, theirs = ([done.token_ids for done in model.generate_batch(prompts, 5)] for model in (graphed, eager))
    assert ours == theirs
    assert runner.capturer.replays > 0


def test_a_draft_stack_over_int8_pages_changes_no_token():
    (plain, _), (guessing, runner) = (model_of(True, "qwen3_5_text", speculate=k, kv_dtype="int8") for k in (0, 3))
    draft = engine_of(guessing).stepper.proposer.runner
    draft.capturer = Counted(draft.capturer or KeepingCapturer())
    assert guessing.generate([5, 9], 7).token_ids == plain.generate([5, 9], 7).token_ids
    assert runner.capturer.replays and draft.capturer.replays


@needs_gpu
@pytest.mark.parametrize("seed", range(3))
def test_batching_caching_and_speculation_change_no_answer(tmp_path, seed):
    tiny.saved(tmp_path, "qwen3_5_text", **SMALL)
    assert serving_mismatch(tmp_path, None, "triton", seed) is None


def test_a_declined_operation_runs_between_graphs(monkeypatch):
    _, eager = model_of(False)
    _, runner = model_of(True)
    monkeypatch.setattr(runner.backend, "declines", lambda op: "for this test" if op.name == "Route" else None)
    for spans in (spans_of(1), spans_of(1, 1, 1)):
        torch.testing.assert_close(runner.run(spans).logits, eager.run(spans).logits, rtol=1e-4, atol=1e-4)
    assert (runner.capturer.captures, runner.capturer.replays) == (3, 3)


def test_capture_keeps_the_collector_off_and_always_ends(monkeypatch):
    events = []

    class Graph:
        def capture_begin(self, capture_error_mode):
            events.append("begin")

        def capture_end(self):
            events.append("end")

    def launch():
        events.append(gc.isenabled())
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    with pytest.raises(KeyboardInterrupt):
        Capturer(DEVICE).capture(launch)
    assert events == ["begin", False, "end"]
    assert gc.isenabled()


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_capture_takes_no_memory_and_a_replay_gives_the_same_bits(dtype):
    (_, runner), (_, eager) = (model_of(wanted, dtype=dtype) for wanted in (True, False))
    for position in range(4):
        spans = spans_of(4, 1, position)
        assert torch.equal(runner.run(spans).logits, eager.run(spans).logits)
    launches = runner.run(spans_of(4)).launches
    with runner.capturer.on_own_stream():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        for launch in launches:
            launch()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert all(map(runner.backend.can_capture, launches))


@needs_gpu
def test_the_embedding_table_can_stay_on_the_host():
    (host, runner), (device, _) = model_of(True, embedding_device="cpu"), model_of(True)
    assert runner.decoder.embedding.table.layout.data.is_pinned()
    assert host.generate(tiny.tokens(20), 8).token_ids == device.generate(tiny.tokens(20), 8).token_ids
