"""Tokens as bytes, for a tokenizer that marks spaces, falls back on bytes and adds a start token."""

import json
import math

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specloom.engine.jobs import Piece
from specloom.engine.sampling.logprobs import Logprob
from specloom.serve.api.answer import Served
from specloom.serve.api.completions.answers import TextAnswer
from specloom.serve.api.completions.parameters import TextParameters
from specloom.serve.api.vocabulary import Offsets, Vocabulary

TOKENS = ["<s>", "▁", "a", "▁a", "é", "<0xE2>", "<0x82>", "<0xAC>"]


@pytest.fixture(scope="module")
def vocabulary():
    core = Tokenizer(models.BPE({text: index for index, text in enumerate(TOKENS)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"))


def test_each_token_has_its_own_bytes(vocabulary):
    expected = [b"<s>", b" ", b"a", b" a", "é".encode(), b"\xe2", b"\x82", b"\xac", b""]
    assert [vocabulary.bytes(token) for token in range(9)] == expected
    assert [vocabulary.text(token) for token in (3, 5, 8)] == [" a", "bytes:\\xe2", "token_id:8"]


def test_offsets_pass_over_what_the_text_does_not_show(vocabulary):
    assert list(Offsets(vocabulary).of([0, 3, 3, 5, 6, 7, 4], "a a€é")) == [0, 0, 1, 3, 3, 3, 4]
    assert list(Offsets(vocabulary, 10).of([3, 0, 5, 2, 2])) == [10, 12, 12, 13, 14]  # " a\ufffdaa"


def test_an_impossible_token_has_a_finite_logprob(vocabulary):
    asked = TextParameters.of({"prompt": "a", "logprobs": 1})
    answer = TextAnswer(Served("m", 8, vocabulary), asked, asked.query(), [[3]])
    piece = Piece("a", [2], "length", logprobs=[Logprob(2, -math.inf, {4: math.nan})])
    found = json.loads(answer.whole({0: [piece]}))["choices"][0]["logprobs"]
    assert (found["token_logprobs"], found["top_logprobs"]) == ([-9999], [{"é": -9999, "a": -9999}])
