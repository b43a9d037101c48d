"""What the prefix cache supplies, and that it changes no answer."""

import pytest

import specloom
from specloom.engine.execute.runner import Runner
from specloom.engine.model import engine_of
from specloom.engine.schedule import prefix_cache as prefixes
from support import tiny
from support.serving import until

SLIDING = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {"attention": tiny.config(), "sliding": tiny.config("qwen3", **SLIDING), "hybrid": tiny.config("qwen3_5_text")}
# Like Qwen's, it opens each answer with a marker that it leaves out of earlier ones, along with their thinking.
REWRITING = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:<think>{% endif %}"
)


@pytest.fixture(scope="module", params=KINDS)
def cold(request):
    return specloom.from_config(KINDS[request.param], "cpu", prefix_cache=False)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tiny.saved(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = REWRITING
    tokenizer.save_pretrained(folder)
    return specloom.load(folder, device="cpu", prefix_cache=False)


def checked(model, cold, prompt, count=6):
    done, alone = (each.generate(prompt, count, ignore_eos=True, logprobs=0) for each in (model, cold))
    assert done.token_ids == alone.token_ids and alone.cached_tokens == 0
    assert [entry.logprob for entry in done.logprobs] == pytest.approx([e.logprob for e in alone.logprobs], abs=2e-4)
    return done


def test_the_ends_of_a_prompt_and_of_its_answer_are_hits(cold):
    model, prompt = specloom.load(cold), tiny.tokens(37)
    first = checked(model, cold, prompt)
    assert first.cached_tokens == 0
    # A prompt's last token is always computed, for its logits, and an answer's last never was.
    assert checked(model, cold, prompt).cached_tokens == 36
    assert checked(model, cold, [*prompt, 262, 262]).cached_tokens == 36
    assert checked(model, cold, [*prompt, *first.token_ids, 1, 2]).cached_tokens == 42
    assert next(model.stream(prompt)).cached_tokens == 36


def test_a_hit_counts_only_up_to_where_every_layer_has_its_state(hybrid):
    model, prompt = specloom.load(hybrid), tiny.tokens(60)
    checked(model, hybrid, prompt)
    # The second finds pages but no state, and leaves a snapshot where the two part.
    assert [checked(model, hybrid, [*prompt[:40], token, 1]).cached_tokens for token in (260, 261)] == [0, 32]


def test_room_for_one_prompt(cold):
    model, (a, b) = tiny.cramped(cold, 70_000), (tiny.tokens(60, seed) for seed in (1, 2))
    counts = [checked(model, cold, prompt).cached_tokens for prompt in (a, b, a, a[:30] + b[30:])]
    assert counts[:2] == [0, 0] and counts[2] < 59 and counts[3] <= 30


def test_the_least_recently_used_snapshot_goes_first(hybrid, monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_SNAPSHOTS", 5)  # each request leaves two
    model, (a, b, c) = specloom.load(hybrid), (tiny.tokens(20, seed) for seed in range(3))
    assert [checked(model, hybrid, prompt).cached_tokens for prompt in (a, b, a, c, a, b)] == [0, 0, 19, 0, 19, 0]


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def test_a_rewritten_answer_hits_up_to_that_answer_and_another_chat_up_to_its_system_prompt(hybrid):
    model, system = specloom.load(hybrid), "You answer in few words."
    checked(model, hybrid, chat(system, "What is rain?"))
    second = checked(model, hybrid, chat(system, "What is rain?", "<think>Hm.</think>Water.", "And snow?"))
    assert second.cached_tokens == len(
        model.tokenizer.encode(f"<s>system:{system}<end><s>user:What is rain?<end><s>assistant:")
    )
    assert checked(model, hybrid, chat(system, "Hi")).cached_tokens == len(
        model.tokenizer.encode(f"<s>system:{system}<end><s>user:")
    )


def test_a_chat_that_the_caller_templated_hits_near_its_end(hybrid):
    model, prompt = specloom.load(hybrid), tiny.tokens(100)
    checked(model, hybrid, prompt)
    assert checked(model, hybrid, [*prompt[:95], 262]).cached_tokens == 84


def test_a_batch_computes_its_common_prefix_once_or_twice(cold):
    prompts = [tiny.tokens(100) + tiny.tokens(30, seed) for seed in range(1, 7)]
    answers = specloom.load(cold).generate_batch(prompts, 3)
    assert answers == cold.generate_batch(prompts, 3)
    assert [done.cached_tokens for done in answers[2:]] == [96] * 4


def test_a_dropped_stream_leaves_its_prefix_and_cached_tokens_are_not_computed(hybrid, monkeypatch):
    model, prompt, run, rows = specloom.load(hybrid), tiny.tokens(30), Runner.run, []
    stream = model.stream(prompt)
    next(stream)
    until(lambda: engine_of(model).stats().paused)
    answer = tiny.greedy(hybrid, prompt, engine_of(model).stats().generated)
    del stream
    monkeypatch.setattr(
        Runner, "run", lambda self, spans, taps: rows.append(len(spans[0].tokens)) or run(self, spans, taps)
    )
    assert (model.generate([*prompt, *answer, 7], 1).cached_tokens, rows) == (29 + len(answer), [2])
