"""The module's loss and gradients against transformers, and the fuzzer's power to tell."""

import pytest
import torch
import torch.nn.functional as F

import specloom
from specloom.parity.configs.space import Unusable
from specloom.parity.fuzz.examples import choice_strings, picker
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.gradients import run_gradient_case
from specloom.parity.fuzz.trial import Inconclusive, trial_of
from specloom.parity.reference import quietly
from specloom.training.autograd import pointwise
from support.depth import DEEP

# Between them they have every operation, and every way of storing a tensor.
SAMPLE = """bamba bloom dbrx deepseek_v32 deepseek_v4 doge gemma3n_text gpt2 gpt_oss inkling2_text jetmoe kimi_linear
mamba qwen3_next qwen4 rwkv""".split()  # noqa: SIM905
ENCODERS = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
UNLIKE = ("hrm_text", "qwen", *ENCODERS)  # see docs/training.md
WITH_DROPOUT = """biogpt bloom codegen ctrl dbrx doge gemma2 gpt2 gpt_bigcode gpt_neo gpt_neox gptj
gpt_neox_japanese modernbert-decoder nemotron_h openai-gpt opt
persimmon phi phi3 seed_oss stablelm starcoder2 xglm""".split()  # noqa: SIM905


def cases(space):
    for choices in list(choice_strings(1, 0))[1:]:
        try:
            yield space.draw(picker(choices), ["autograd"], 0)
        except Unusable:
            continue


@pytest.mark.parametrize("model_type", [t for t in specloom.architectures() if t not in UNLIKE] if DEEP else SAMPLE)
def test_every_gradient_is_that_of_transformers(model_type):
    if DEEP:
        specloom.fuzz(model_type, examples=20, gradients=True).assert_passed()
        return
    space = Fuzzer.of(model_type).space
    with quietly():
        for case in cases(space):
            try:
                assert run_gradient_case(space.spec, space.reference, case) is None
                return
            except Inconclusive:
                continue
    pytest.fail("nothing was compared")


def test_the_command_names_a_gradient_that_is_wrong(cli, monkeypatch):
    right = pointwise._RmsNorm.backward

    def one_percent_off(ctx, grad):
        of_x, of_weight, _ = right(ctx, grad)
        return of_x, of_weight * 1.01, None

    monkeypatch.setattr(pointwise._RmsNorm, "backward", staticmethod(one_percent_off))
    monkeypatch.setattr("specloom.parity.fuzz.shrinking.MAX_TRIALS", 2)
    outcome = cli("fuzz", "llama", "--gradients", "--examples", 1)
    assert outcome.status == 1
    assert "norm.weight differs by 0.01" in outcome.out and "--gradients --replay" in outcome.out


@pytest.mark.parametrize("model_type", WITH_DROPOUT if DEEP else ["gpt2", "gemma2", "opt"])
def test_each_dropout_is_where_transformers_has_it(model_type, monkeypatch):
    """With a fixed function in place of the noise, the two must agree in training mode too."""
    attention = F.scaled_dot_product_attention

    def fused(*args, dropout_p=0.0, **kwargs):
        return attention(*args, **kwargs) * (1 + dropout_p)

    monkeypatch.setattr(F, "dropout", lambda x, p=0.5, training=True, inplace=False: x * (1 + p) if training else x)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused)
    space = Fuzzer.of(model_type).space
    case = next(cases(space))
    keys = [key for key in space.domains if "drop" in key]
    rates = {key: 0.0 if "layerdrop" in key else 0.1 + 0.07 * index for index, key in enumerate(keys)}
    case = case.changed(config=space.assemble(space.flatten(case.config) | rates), dtype="float32")
    ids = torch.arange(3, 12)[None]
    with quietly(), trial_of(space.reference, case) as trial:
        ours = specloom.module(trial.folder)
        without = ours(ids).logits
        theirs = trial.module.train()(ids, use_cache=False).logits
    assert not torch.allclose(without, theirs, atol=1e-3)
    torch.testing.assert_close(ours.train()(ids).logits, theirs, atol=2e-4, rtol=2e-4)
