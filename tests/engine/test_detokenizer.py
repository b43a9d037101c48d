"""Streamed text equals transformers' decoding, for every kind of tokenizer."""

import json

import pytest
import sentencepiece
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

import specloom
from specloom.engine.text.detokenizer import Detokenizer
from support import tiny

WORDS = ["a", "b", "it", ".", ",", "?", "'", "'s", "n't", "n", "t", "'v", "e", "ve", "é", "\ufffd"]
BYTES = [f"<0x{byte:02X}>" for byte in "\n é€🙂".encode()]
PIECES = ["<unk>", "▁", "▁▁", *WORDS, *(f"▁{word}" for word in WORDS)]
MANY = settings(max_examples=4 * settings.default.max_examples)


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def wrapped(model, decoder, **options):
    core = Tokenizer(model)
    core.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def byte_level(**options):
    to_symbols = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((symbols, _),) = to_symbols.pre_tokenize_str(" é€🙂a\n")
    tokens = [*symbols, *(symbols[i : i + 3] for i in range(len(symbols))), "Ġ.", "Ġ'", ".", "'s", "Ġn't"]
    return wrapped(models.BPE(numbered(tokens), []), decoders.ByteLevel(), **options)


def byte_fallback():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    model = models.BPE(numbered([*PIECES[:6], "▁a", *BYTES]), [], byte_fallback=True)
    return wrapped(model, decoders.Sequence(steps))


def unigram(**options):
    return wrapped(models.Unigram([(piece, -1.0) for piece in PIECES], 0), decoders.Metaspace(), **options)


def wordpiece(**options):
    model = models.WordPiece(numbered(["[UNK]", *WORDS, "##a", "##'", "##t"]))
    return wrapped(model, decoders.WordPiece(), **options)


def python_bpe(folder):
    (folder / "vocab.json").write_text(json.dumps(numbered(["<unk>", *WORDS, "a@@", "it@@"])))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    files = [str(folder / name) for name in ("vocab.json", "merges.txt")]
    return transformers.CTRLTokenizer(*files, clean_up_tokenization_spaces=True)


def python_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b it . it's a, b ab"] * 9),
        model_prefix=str(folder / "sp"),
        vocab_size=273,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    return SentencePieceBackend(vocab_file=str(folder / "sp.model"), unk_token="<unk>")


CLEAN = {"clean_up_tokenization_spaces": True}
FORCED = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
KINDS = {
    "byte-level": lambda _: byte_level(),
    "byte-level, asked to clean up": lambda _: byte_level(**CLEAN),
    "byte-level, forced to clean up": lambda _: byte_level(**CLEAN, **FORCED),
    "byte fallback": lambda _: byte_fallback(),
    "unigram": lambda _: unigram(),
    "unigram, cleaning up": lambda _: unigram(**CLEAN),
    "wordpiece": lambda _: wordpiece(),
    "wordpiece, cleaning up": lambda _: wordpiece(**CLEAN),
    "word endings": lambda _: wrapped(models.BPE(numbered(["a", "a</w>", ".</w>", "</w>"]), []), decoders.BPEDecoder()),
    "no decoder": lambda _: wrapped(models.WordLevel(numbered(WORDS), "a"), None, **CLEAN),
    "python bytes": lambda _: transformers.ByT5Tokenizer(extra_ids=0),
    "python bpe": python_bpe,
    "python sentencepiece": python_sentencepiece,
}


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    made = KINDS[request.param](tmp_path_factory.mktemp("tokenizer"))
    made.add_tokens(["<think>", "  "])
    made.add_special_tokens({"bos_token": "<start>", "eos_token": "<end>"})
    return made


def answers(tokenizer, longest=40):
    """Lists of tokens. Of a large vocabulary, only the last tokens and a few bytes are drawn, so that they meet."""
    size = len(tokenizer)
    some = [*range(max(0, size - 60), size), *(byte + 3 for byte in "\n é€🙂".encode() if size > 256)]
    runs = st.tuples(st.sampled_from(some), st.sampled_from([1, 1, 1, 2, 3, 9]), st.sampled_from([0, 1]))
    return st.lists(runs, max_size=longest).map(
        lambda drawn: [(first + step * index) % size for first, count, step in drawn for index in range(count)]
    )


def streamed(tokenizer, prompt, answer, stops=()):
    """The text, and the number of tokens that were taken."""
    text = Detokenizer(tokenizer, prompt, stops)
    pieces = []
    for token in answer:
        pieces.append(text.add(token))
        if text.stopped:
            break
    return "".join(pieces) + text.finish(), len(pieces)


@MANY
@given(data=st.data())
def test_an_answer_alone_is_what_transformers_decodes(tokenizer, data):
    answer = data.draw(answers(tokenizer))
    assert streamed(tokenizer, [], answer)[0] == tokenizer.decode(answer, skip_special_tokens=True)


@MANY
@given(data=st.data())
def test_a_continuation_is_what_it_adds_to_the_decoded_prompt(tokenizer, data):
    word = tokenizer.convert_tokens_to_ids("<think>")
    silent = [tokenizer.bos_token_id] * data.draw(st.sampled_from([0, 1, 20]))
    prompt = [*data.draw(answers(tokenizer, 6)), word, *silent]
    answer = data.draw(answers(tokenizer))
    before, whole = tokenizer.decode([prompt, prompt + answer], skip_special_tokens=True)
    assert before + streamed(tokenizer, prompt, answer)[0] == whole


@MANY
@given(data=st.data())
def test_an_answer_ends_at_the_first_token_with_which_it_holds_a_stop_string(tokenizer, data):
    answer = [token for token in data.draw(answers(tokenizer, 12)) if token not in tokenizer.all_special_ids]
    texts = [tokenizer.decode(answer[:count]) for count in range(len(answer) + 1)]
    start = data.draw(st.integers(0, len(texts[-1])))
    stop = texts[-1][start : start + data.draw(st.integers(1, 5))].replace("\ufffd", "") or "never"
    count = next((count for count, text in enumerate(texts) if stop in text), len(answer))
    assert streamed(tokenizer, [], answer, [stop]) == (texts[count].partition(stop)[0], count)


def test_tokens_past_the_vocabulary_have_no_text_and_the_work_for_a_token_does_not_grow(tokenizer, monkeypatch):
    word = tokenizer.convert_tokens_to_ids("<think>")
    expected = tokenizer.decode([word] * 100)
    lengths = []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    answer = [word, len(tokenizer) + 5] * 100 + [tokenizer.bos_token_id] * 100
    assert streamed(tokenizer, [], answer)[0] == expected
    assert max(lengths) < 20


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("é€".encode()[:-1], "€".encode()[-1:], "€"),
        ("é€".encode()[:-1], b"", ""),
        ("é\n".encode(), "€".encode()[:1], "\ufffd"),
    ],
)
def test_bytes_at_the_end_of_a_prompt_are_not_repeated(prompt, answer, expected):
    tokenizer = byte_fallback()
    prompt, answer = (tokenizer.convert_tokens_to_ids([f"<0x{b:02X}>" for b in each]) for each in (prompt, answer))
    assert streamed(tokenizer, prompt, answer)[0] == expected


def test_a_new_turn_stands_alone_and_a_continuation_keeps_its_space(llama_folder, force):
    tokenizer = unigram(**CLEAN, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    tokenizer.save_pretrained(llama_folder)
    model = specloom.load(llama_folder)
    force(tokens := tokenizer.convert_tokens_to_ids(["▁it", "▁'s", "▁a", "▁."]))
    messages = [{"role": "user", "content": "a"}]
    assert model.generate(messages, 4).text == tokenizer.decode(tokens) == "it's a."
    assert model.generate("a", 4).text == " it's a."
    assert model.generate(messages, 4, chat_template_kwargs={"continue_final_message": True}).text == " it's a."


def test_json_is_not_cleaned_up(llama, monkeypatch):
    tokenizer = tiny.tokenizer()
    for name, value in (CLEAN | FORCED).items():
        setattr(tokenizer, name, value)
    monkeypatch.setattr(llama, "tokenizer", tokenizer)
    assert llama.generate("a", json_schema={"const": "a ."}).text == '"a ."'
