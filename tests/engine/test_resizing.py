"""A step of a new size comes from an earlier trace, and is exactly what its own trace would give."""

import random

import pytest

import specloom
from specloom.blocks.stack.decoder import Decoder
from specloom.engine.model import engine_of
from specloom.kernels.batch import Shape
from specloom.kernels.cpu import library
from specloom.parity.configs.space import Unusable
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.registry.spec import load_spec
from support import tiny
from support.depth import DEEP

pytestmark = pytest.mark.skipif(not library.instruction_sets(), reason="the native kernels were not built")

VARIED = ["qwen3_next", "deepseek_v32", "qwen4", "deepseek_v4", "kimi_linear", "jamba", "gemma4_text", "gpt_oss"]


@pytest.fixture
def traces(monkeypatch):
    """The shape of each trace so far."""
    shapes = []
    forward = Decoder.forward

    def counted(self, tracer, *taps):
        shapes.append(tracer.batch.shape)
        return forward(self, tracer, *taps)

    monkeypatch.setattr(Decoder, "forward", counted)
    return shapes


def drawn_model(model_type, draw):
    space = Fuzzer.of(model_type).space
    while True:
        try:
            config = space.draw(draw.choice, ["cpu"], 0).config
        except Unusable:
            continue
        return specloom.from_config(config, "cpu", backend="cpu", max_batch_tokens=200, memory="200MiB")


@pytest.mark.parametrize(
    "model_type",
    [name for name in specloom.architectures() if name != "qwen" and load_spec(name).has_head] if DEEP else VARIED,
)
def test_a_resized_step_is_word_for_word_a_traced_one(model_type):
    draw = random.Random(0)
    runner = engine_of(drawn_model(model_type, draw)).runner
    for _ in range(25):
        tokens = draw.choice([draw.randint(1, 4), draw.randint(1, 200)])
        sequences = draw.choice([1, tokens, draw.randint(1, tokens)])
        outputs = draw.choice([sequences, tokens, draw.randint(0, tokens)])
        if runner.workspace.outgrown:  # older recordings rightly keep the old buffers
            runner.forget()
        recording = runner._recording(Shape(tokens, sequences, outputs, 64), ())
        holding = runner.latest_ops()
        if (encoded := runner.backend.encode(holding)) and not any(op.name == "ExpandPages" for op in holding):
            assert [word for launch in recording.launches for word in launch.args[0]] == encoded.words.tolist()
        assert len(() if recording.logits is None else recording.logits) == outputs


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_new_lengths_and_batch_sizes_need_no_new_trace(tmp_path, traces, family):
    reference = tiny.saved(tmp_path, family)
    model = specloom.load(tmp_path, device="cpu", backend="cpu", prefix_cache=False)

    def answers_rightly(*lengths):
        prompts = [tiny.tokens(length, seed) for seed, length in enumerate(lengths)]
        answers = model.generate_batch(prompts, 2, ignore_eos=True)
        assert [answer.token_ids for answer in answers] == [tiny.greedy(reference, prompt, 2) for prompt in prompts]

    for lengths in ([20], [21], [9, 4, 5], [3, 8, 6, 7]):
        answers_rightly(*lengths)
    traces.clear()
    for lengths in ([2], [150], [37], [50, 60], [4, 9, 2, 30, 11, 3, 5]):
        answers_rightly(*lengths)
    assert traces == []


def test_the_workspace_never_moves():
    model = specloom.from_config(tiny.config("qwen3_5_moe_text"), "cpu", max_batch_tokens=100)
    workspace = engine_of(model).runner.workspace
    reserved = workspace.nbytes
    model.generate_batch([tiny.tokens(length) for length in (150, 3, 70)], 3, prompt_logprobs=0)
    assert (workspace.nbytes, workspace.outgrown) == (reserved, 0)
