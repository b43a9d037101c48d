"""Guessing ahead changes the number of steps, and no answer."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

import specloom
from specloom import SpecloomError
from specloom.engine.execute.runner import Runner
from specloom.engine.model import engine_of, loaded_of
from specloom.engine.speculate.ngram import Lookup
from specloom.engine.speculate.proposers import MtpProposer, NgramProposer
from specloom.registry.discovery import SHIPPED
from support import tiny

PROMPT = tiny.tokens(21)
RENAMED = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def saved_with_head(folder, family="qwen3_5_text"):
    """transformers' main model and its draft head, which is saved under Qwen's names."""
    main = tiny.saved(folder, family)
    main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
    head, generator, stored = MtpModel(main, 1).eval().requires_grad_(False), torch.Generator().manual_seed(1), {}
    for name, weight in head.layers[0].named_parameters():
        weight.copy_(
            torch.randn(weight.shape, generator=generator) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.7)
        )
        part, _, rest = name.partition(".")
        stored[f"mtp.{RENAMED.get(part, 'layers.0')}.{rest}"] = weight.clone()
    tiny.edit_tensors(folder, lambda tensors: tensors | stored)
    return main, head


def their_drafts(main, head, tokens, count):
    """The logits of `count` guesses after `tokens`, each from the head's own output for the guess before."""
    hidden, ids, logits = main.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, tokens[1:], []
    for _ in range(count):
        positions = torch.arange(1, len(ids) + 1)[None]
        output = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([ids]))[:, -1:]
        logits.append(head.shared_head(output)[0, 0])
        hidden, ids = torch.cat([hidden, output], dim=1), [*ids, int(logits[-1].argmax())]
    return logits


@pytest.fixture
def drafted(monkeypatch):
    """Every row of logits that a draft head gives."""
    rows, run = [], Runner.run

    def watched(self, spans, taps):
        result = run(self, spans, taps)
        if hasattr(self.decoder, "join") and result.logits is not None:
            rows.extend(result.logits.clone())
        return result

    monkeypatch.setattr(Runner, "run", watched)
    return rows


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")
    return folder, *saved_with_head(folder)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_the_heads_logits_are_transformers(tmp_path, family, backend, drafted):
    main, head = saved_with_head(tmp_path, family)
    model = specloom.load(tmp_path, device="cpu", backend=backend, speculate=3, max_batch_tokens=8)
    answer = model.generate(PROMPT, 9).token_ids
    assert answer == tiny.greedy(main, PROMPT, 9)
    # Those after the prompt, and those after a step whose guesses were rejected.
    expected = [row for new in (1, 2) for row in their_drafts(main, head, PROMPT + answer[:new], 3)]
    tiny.assert_same(torch.stack(drafted[:6]), torch.stack(expected))


def test_each_sequence_of_a_batch_gets_its_own_guesses(checkpoint, drafted):
    folder, main, head = checkpoint
    prompts = [PROMPT, tiny.tokens(5, 1), tiny.tokens(16, 2)]
    answers = specloom.load(folder, device="cpu", speculate=2).generate_batch(prompts, 5)
    expected = [their_drafts(main, head, p + done.token_ids[:1], 2) for p, done in zip(prompts, answers, strict=True)]
    tiny.assert_same(torch.stack(drafted[:6]), torch.stack([each[turn] for turn in (0, 1) for each in expected]))


@pytest.mark.parametrize(("shared", "cached"), [(16, 0), (17, 16), (40, 39)])
def test_a_cached_position_of_the_head_depends_on_the_next_token(tmp_path, drafted, shared, cached):
    main, head = saved_with_head(tmp_path)
    model, first = specloom.load(tmp_path, device="cpu", speculate=1), tiny.tokens(40)
    for prompt in (first, [*first[:33], 262], [*first[:17], 262]):  # these leave snapshots at 32 and at 16
        model.generate(prompt, 1)
    prompt = [*first[:shared], 261]
    done = model.generate(prompt, 3)
    assert done.cached_tokens == cached
    tiny.assert_same(drafted[0], their_drafts(main, head, prompt + done.token_ids[:1], 1)[0])


def test_the_head_is_skipped_unless_asked_for_and_a_second_engine_can_still_read_it(checkpoint, cli, drafted):
    folder, main, head = checkpoint
    plain = specloom.load(folder, device="cpu")
    assert plain.num_parameters == main.num_parameters() and len(loaded_of(plain).stacks) == 1
    count = sum(name.startswith("mtp.") for name in load_file(folder / "model.safetensors"))
    assert f"{count} skipped" in cli("check", folder).out and " 0 skipped" in cli("check", folder, "--speculate", 1).out
    third = specloom.load(specloom.load(plain, speculate=1), speculate=2)
    done = third.generate(PROMPT, 4)
    assert done == plain.generate(PROMPT, 4)
    tiny.assert_same(drafted[0], their_drafts(main, head, PROMPT + done.token_ids[:1], 1)[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: {k: v for k, v in tensors.items() if k != "mtp.fc.weight"}, "lacks mtp.fc.weight"),
        (lambda tensors: tensors | {"mtp.layers.1.input_layernorm.weight": torch.ones(36)}, "uses mtp.layers.1"),
        (lambda tensors: tensors | {"mtp.fc.weight": torch.ones(36, 36)}, r"needs \[36, 72\]"),
    ],
)
def test_a_damaged_head_stops_the_load_only_when_it_is_wanted(tmp_path, change, words):
    saved_with_head(tmp_path)
    tiny.edit_tensors(tmp_path, change)
    specloom.load(tmp_path)
    with pytest.raises(SpecloomError, match=words):
        specloom.load(tmp_path, speculate=1)


def test_a_checkpoint_that_dropped_its_head_looks_up(tmp_path, checkpoint):
    tiny.saved(tmp_path, "qwen3_5_text")
    proposers = [type(engine_of(specloom.load(f, speculate=2)).stepper.proposer) for f in (tmp_path, checkpoint[0])]
    assert proposers == [NgramProposer, MtpProposer]


def test_a_config_with_no_sizes_for_the_heads_layer_looks_up(tmp_path):
    tiny.saved(tmp_path, "qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"], num_key_value_heads=4)
    model = specloom.load(tmp_path, speculate=2)
    assert type(engine_of(model).stepper.proposer) is NgramProposer
    assert model.generate(PROMPT, 4).token_ids == specloom.load(tmp_path).generate(PROMPT, 4).token_ids


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{layer_types: [full_attention]}", "{layer_type: [full_attention]}", 'Did you mean "layer_types"'),
        ("{layer_types: [full_attention]}", "{layer_types: [linear_attention]}", "no recurrent state"),
        (" join: fc,", "", 'no name for the tensor "join"'),
        ("    draft: {prefix", "    drafts: {prefix", "weights.safetensors.draft"),
    ],
)
def test_faults_in_a_specs_draft(tmp_path, old, new, words):
    (spec := tmp_path / "mine.yaml").write_text((SHIPPED / "qwen3_5.yaml").read_text().replace(old, new))
    with pytest.raises(SpecloomError, match=words):
        specloom.from_config(tiny.config("qwen3_5_text"), spec=spec, speculate=1)


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ("abcdefg", ""),
        ("abcdefg_ab", ""),
        ("abcdefg_abc", "de"),
        ("abcdefghijk_abcdef", "ghij"),
        ("abcxy_abczw-abc", "zw"),
        ("abababab", "abab"),
    ],
)
def test_look_up(tokens, guess):
    lookup = Lookup()
    for length in range(1, len(tokens) + 1):
        found = lookup.guess(tokens.encode()[:length], 4)
    assert bytes(found) == guess.encode() == bytes(Lookup().guess(tokens.encode(), 4))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0, "top_k": 2, "seed": 4, "frequency_penalty": 0.02}], ids=str
)
def test_an_answer_keeps_its_very_tokens_in_fewer_steps(family, sampling):
    plain = specloom.load(tiny.reference(family, vocab_size=4), device="cpu")  # so few tokens must repeat
    guessing = specloom.load(plain, speculate=4)
    assert guessing.generate([1, 2], 120, **sampling) == plain.generate([1, 2], 120, **sampling)
    counts = engine_of(guessing).stepper.counts
    assert counts.steps + counts.accepted == 120 and 0 < counts.accepted <= counts.guessed


@pytest.mark.parametrize(("options", "text"), [({"stop": "ef"}, "abcd"), ({"max_new_tokens": 5}, "abcde")])
def test_an_answer_ends_within_a_run_of_accepted_guesses(llama, force, options, text):
    force(b"abcdefghij")
    model = specloom.load(llama, speculate=8)
    assert model.generate("12345678abcdefghij_12345678", **options).text == text
    assert engine_of(model).stepper.counts.steps == 2 and engine_of(model).stepper.scheduler.idle
