"""Comparing a model whose experts are streamed with the resident one."""

import specloom
from specloom.engine.model import engine_of
from support import tiny

PROMPT = tiny.tokens(21)


def load(source, **options):
    return specloom.load(source, device="cpu", **options)


def stats(model):
    return engine_of(model).stats().experts


def answers(model):
    """The logits of a long step, then tokens and their probabilities from short ones."""
    done = model.generate(PROMPT, 4, logprobs=0, ignore_eos=True)
    return tiny.logits(model, PROMPT).tolist(), done.token_ids, done.logprobs


def assert_streams(source, *caches, **options):
    expected = answers(load(source, **options))
    for cache in caches:
        model = load(source, expert_cache=cache, **options)
        assert answers(model) == expected and stats(model).misses
