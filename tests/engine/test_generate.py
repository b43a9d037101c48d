"""Prompts in, text out, and where an answer ends."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import specloom
from specloom import SpecloomError
from specloom.engine.text.detokenizer import Detokenizer
from support import tiny


def test_every_form_of_prompt_continues_as_transformers_does(llama, llama_reference):
    expected = tiny.greedy(llama_reference, b"Hello", 20)
    for prompt in ("Hello", list(b"Hello"), tuple(b"Hello"), torch.tensor(list(b"Hello")), np.array(list(b"Hello"))):
        done = llama.generate(prompt, 20, ignore_eos=True)
        assert (done.token_ids, done.finish_reason) == (expected, "length")
        assert done.text == llama.tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(("options", "speaker"), [(None, "assistant"), ({"speaker": "oracle"}, "oracle")])
def test_messages_are_templated(llama, options, speaker):
    done = llama.generate([{"role": "user", "content": "Hi"}], 12, chat_template_kwargs=options)
    assert done == llama.generate(f"<s>user:Hi<end><s>{speaker}:", 12)


def test_batches_and_streams_equal_single_requests(llama):
    prompts = ["a", tiny.tokens(40), [{"role": "user", "content": "Hi"}]]
    singles = [llama.generate(prompt, 15, 0.8, seed=5) for prompt in prompts]
    assert llama.generate_batch(iter(prompts), 15, 0.8, seed=5) == singles
    pieces = list(llama.stream("a", 15, 0.8, seed=5))
    assert "".join(piece.text for piece in pieces) == singles[0].text
    assert [token for piece in pieces for token in piece.token_ids] == singles[0].token_ids
    assert llama.generate_batch([]) == []


def test_limits(llama):
    assert llama.generate("a", 0).token_ids == []
    assert [piece.finish_reason for piece in llama.stream("a", 0)] == ["length"]
    for limit in (None, 50):
        done = llama.generate(tiny.tokens(197), limit, ignore_eos=True)
        assert (len(done.token_ids), done.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "not a NoneType"),
        (b"a", {}, "not a bytes"),
        ([1, 263], {}, "263 is outside the vocabulary"),
        ([1.5], {}, "whole number"),
        (["a", "b"], {}, "generate_batch"),
        ([1] * 200, {}, "the context is 200"),
        ([{"content": "Hi"}], {}, "role"),
        ("a", {"max_tokens": 3}, 'Did you mean "max_new_tokens"'),
        ("a", {"max_new_tokens": 1.5}, "max_new_tokens"),
        ("a", {"top_k": -2}, "top_k"),
        ("a", {"top_k": True}, "top_k"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"frequency_penalty": -1e300}, "frequency_penalty"),
        ("a", {"stop": [3]}, "stop"),
    ],
)
def test_bad_requests_are_refused_at_the_call(llama, prompt, options, words):
    for call in (llama.generate, llama.stream):
        with pytest.raises(SpecloomError, match=words):
            call(prompt, **options)


def test_without_a_tokenizer_only_ids_will_do(llama_reference):
    model = specloom.load(llama_reference)
    assert model.generate([1, 2], 3).token_ids == tiny.greedy(llama_reference, [1, 2], 3)
    for prompt, options in (("a", {}), ([1], {"stop": "a"})):
        with pytest.raises(SpecloomError, match="no tokenizer"):
            model.generate(prompt, **options)


@pytest.mark.parametrize("end", [tiny.END, tiny.OTHER_END, ord("."), ord("!")])
def test_any_end_token_of_tokenizer_config_or_generation_config_ends_the_turn(llama_folder, force, end):
    tiny.edit_json(llama_folder / "config.json", eos_token_id=tiny.OTHER_END)
    tiny.edit_json(llama_folder / "generation_config.json", eos_token_id=[ord("."), ord("!")])
    model = specloom.load(llama_folder)
    force([*b"ab", end, *b"cd"])
    done = model.generate("x", 5)
    assert (done.text, done.token_ids, done.finish_reason) == ("ab", [*b"ab", end], "stop")
    assert model.generate("x", 5, ignore_eos=True).text.endswith("cd")


def test_the_end_token_of_a_nested_config(force):
    config = {"model_type": "qwen3_5", "eos_token_id": 7, "text_config": tiny.config("qwen3_5_text", eos_token_id=9)}
    for end in (7, 9):
        force([1, end, 2])
        assert specloom.from_config(config, "cpu").generate([1], 3).token_ids == [1, end]


@pytest.mark.parametrize(
    ("answer", "stop", "text", "reason"),
    [
        ("aENDb", "END", "a", "stop"),
        ("aENENDb", ["END"], "aEN", "stop"),
        ("aEN", "END", "aEN", "length"),
        ("abcd", ("cd", "bcd"), "a", "stop"),
        ("a🙂b", "🙂", "a", "stop"),
        ("ND", "END", "ND", "length"),  # the prompt's E is no part of the answer
    ],
)
def test_stop_strings_are_never_sent(llama, force, answer, stop, text, reason):
    force(answer.encode())
    done = llama.generate("E", len(answer.encode()), stop=stop)
    assert (done.text, done.finish_reason) == (text, reason)
    assert "".join(piece.text for piece in llama.stream("E", len(answer.encode()), stop=stop)) == text


@pytest.mark.parametrize(
    ("answer", "stop", "text", "length"),
    [
        ("ab<other>cd", "<other>", "ab", 3),
        ("ab<other>cd", "b<other>c", "a", 4),
        ("ab<other><s>cd", "<other><s>", "ab", 4),
        ("ab<other>cd", "<oth", "ab", 3),
        ("ab<other>cd", "bc", "a", 4),
        ("ab<s>c<other>d", "b<other>", "abcd", None),
    ],
)
def test_a_stop_string_may_spell_special_tokens(llama, force, answer, stop, text, length):
    force(tokens := llama.tokenizer.encode(answer))
    for prompt in ("x", [{"role": "user", "content": "x"}]):
        done = llama.generate(prompt, len(tokens), stop=stop)
        assert (done.text, done.token_ids) == (text, tokens[:length])
        assert done.finish_reason == ("stop" if length else "length")
        assert "".join(piece.text for piece in llama.stream(prompt, len(tokens), stop=stop)) == text


def test_the_generation_configs_stop_strings_are_the_default(llama_folder, force):
    tiny.edit_json(llama_folder / "generation_config.json", stop_strings=["b", "<other>"])
    model = specloom.load(llama_folder)
    force(b"abcd")
    assert [model.generate("x", 4, stop=stop).text for stop in (None, "d", [])] == ["a", "abc", "abcd"]
    for path in llama_folder.glob("tokenizer*"):
        path.unlink()
    assert specloom.load(llama_folder).generate([1], 4).token_ids == list(b"abcd")


def test_characters_that_span_tokens_arrive_whole_in_concurrent_streams(llama, force):
    force("a🙂é".encode())
    first, second = zip(*zip(llama.stream("x", 7), llama.stream("漢字", 7), strict=True), strict=True)
    assert [piece.text for piece in first] == [piece.text for piece in second] == ["a", "", "", "", "🙂", "", "é"]


@pytest.mark.parametrize("prompt", ["a", "漢字", "🙂漢", "🙂"])
def test_byte_fallback_keeps_spaces_and_characters(prompt):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": 256}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    for answer, expected in (([256, 256], " word word"), ([*"語🙂".encode(), 256], "語🙂 word")):
        text = Detokenizer(tokenizer, list(prompt.encode()), [])
        assert "".join(map(text.add, answer)) + text.finish() == expected


def test_damaged_weights_are_an_error_and_not_an_answer(llama_folder):
    tiny.edit_tensors(llama_folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    with pytest.raises(SpecloomError, match="not finite"):
        specloom.load(llama_folder).generate("a", 3)
