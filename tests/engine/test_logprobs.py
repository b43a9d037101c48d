import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.execute.runner import Runner
from support import tiny


def assert_scores(entries, tokens, logits, alternatives):
    scores = logits.log_softmax(1)
    assert [entry.token_id for entry in entries] == tokens
    for entry, row in zip(entries, scores, strict=True):
        values, indices = row.topk(alternatives)
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-3)
        assert list(entry.top) == indices.tolist()
        assert list(entry.top.values()) == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 7}, {"max_batch_tokens": 1}, {"speculate": 3}], ids=str)
def test_they_are_the_models_own_whatever_the_sampling(llama, llama_reference, options):
    model, prompt = specloom.load(llama, **options), tiny.tokens(9) * 3
    for _ in range(2):  # the second finds its prompt cached, and must still score it
        done = model.generate(
            prompt, 8, 1.5, seed=0, presence_penalty=1, logprobs=3, prompt_logprobs=2, ignore_eos=True
        )
        logits = tiny.logits(llama_reference, prompt + done.token_ids)
        assert done.prompt_logprobs[0] is None
        assert_scores(done.prompt_logprobs[1:], prompt[1:], logits[:26], 2)
        assert_scores(done.logprobs, done.token_ids, logits[26:-1], 3)


def test_a_prompt_that_loses_its_pages_while_it_is_scored(llama, llama_reference):
    model, prompts = tiny.cramped(llama, 7 * 12_288, max_batch_tokens=2), [tiny.tokens(n, n) for n in (14, 75)]
    for prompt, done in zip(prompts, model.generate_batch(prompts, 37, prompt_logprobs=0), strict=True):
        assert_scores(done.prompt_logprobs[1:], prompt[1:], tiny.logits(llama_reference, prompt)[:-1], 0)


def test_scoring_alone_may_fill_the_context(llama, llama_reference):
    prompt = tiny.tokens(200)
    done = llama.generate(prompt, 0, prompt_logprobs=0, logprobs=1)
    assert (done.token_ids, done.logprobs, done.finish_reason) == ([], [], "length")
    assert_scores(done.prompt_logprobs[1:], prompt[1:], tiny.logits(llama_reference, prompt)[:-1], 0)
    assert llama.generate([5], 0, prompt_logprobs=0).prompt_logprobs == [None]


def test_streams_carry_them_and_they_are_absent_unless_asked_for(llama):
    pieces = list(llama.stream("abc", 3, logprobs=True, prompt_logprobs=0))
    assert [[entry.token_id for entry in piece.logprobs] for piece in pieces] == [piece.token_ids for piece in pieces]
    assert [piece.prompt_logprobs and len(piece.prompt_logprobs) for piece in pieces] == [3, None, None]
    done = llama.generate("abc", 3, logprobs=False)
    assert done.logprobs is None and done.prompt_logprobs is None


@pytest.mark.parametrize("value", [-1, 101, 1.5, "many"])
@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_bad_counts(llama, name, value):
    with pytest.raises(SpecloomError, match=name):
        llama.generate("a", **{name: value})


def test_the_head_runs_only_on_the_rows_asked_for(llama, monkeypatch):
    run, rows = Runner.run, []

    def watched(self, spans, taps):
        result = run(self, spans, taps)
        rows.append(0 if result.logits is None else len(result.logits))
        return result

    monkeypatch.setattr(Runner, "run", watched)
    specloom.load(llama, max_batch_tokens=16).generate(tiny.tokens(40), 2)
    assert rows == [0, 0, 1, 1]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_taps_leave_the_logits_bit_identical(family, backend):
    model, ids = specloom.from_config(tiny.config(family), "cpu", backend=backend), [tiny.tokens(21)]
    assert torch.equal(model(ids, taps=[1, 0], output_hidden_states=True).logits, model(ids).logits)


def test_a_prompt_may_hold_tokens_that_the_head_has_no_row_for(tmp_path):
    (spec := tmp_path / "narrow.yaml").write_text(
        "spec_version: 1\nmodel_type: narrow\nextends: llama\nhead: {rows: 99}"
    )
    model = specloom.from_config(tiny.config(), "cpu", spec=spec)
    done = model.generate([1, 200, 98], 3, repetition_penalty=1.5, prompt_logprobs=100)
    assert [entry.logprob == -torch.inf for entry in done.prompt_logprobs[1:]] == [True, False]
    assert len(done.prompt_logprobs[1].top) == 99 and max(done.token_ids) < 99
