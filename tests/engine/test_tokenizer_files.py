"""Tokenizers and chat templates are found wherever other programs find them, however their files were saved."""

import base64
import json

import pytest
import sentencepiece
import transformers
from gguf import SpecialVocab

import specloom
from specloom import SpecloomError
from specloom.engine.model import inputs_of
from specloom.engine.text.tokenizer_files import load_tokenizer
from support import tiny
from support.chatting import tool, user

TEXT = "ab ab, é\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
TEKKEN_SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]


def prompt_of(folder, messages=None, **options):
    model = specloom.load(folder)
    return inputs_of(model).request(messages or user(), inputs_of(model).options(options)).ids


def load(folder):
    return load_tokenizer(folder, "m", False)


@pytest.fixture
def bare(llama_folder):
    """A checkpoint with no tokenizer and no template."""
    for path in [*llama_folder.glob("tokenizer*"), llama_folder / "chat_template.jinja"]:
        path.unlink()
    return llama_folder


def write_class(folder, name, **settings):
    tiny.write_json(folder / "tokenizer_config.json", {"tokenizer_class": name, **settings})


def write_tekken(folder, **changes):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab"]
    content = {
        "config": {"pattern": r" ?\w+|\s+|.", "default_vocab_size": 263, "default_num_special_tokens": 5},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(piece).decode()} for i, piece in enumerate(pieces)],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(TEKKEN_SPECIALS)],
    }
    tiny.write_json(folder / "tekken.json", content | changes)


def write_wordpiece(folder):
    (folder / "vocab.txt").write_text("a\n##b\n,\n[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\n")
    write_class(folder, "BertTokenizer")


def write_merges(folder):
    tiny.write_json(folder / "vocab.json", {"a": 0, "b": 1, "ab": 2, "Ġ": 3, "<|endoftext|>": 4})
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    write_class(folder, "GPT2Tokenizer")


def write_sentencepiece(folder, name="sentencepiece.bpe.model", kind="MBartTokenizer"):
    with (folder / name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9), model_writer=file, vocab_size=20, hard_vocab_limit=False, minloglevel=2
        )
    write_class(folder, kind)


def write_versioned(folder):
    tiny.tokenizer().backend_tokenizer.save(str(folder / "tokenizer.4.0.0.json"))
    write_class(folder, "PreTrainedTokenizerFast", fast_tokenizer_files=["tokenizer.4.0.0.json"])


LAYOUTS = {
    "tokenizer.json": lambda folder: tiny.tokenizer().save_pretrained(folder),
    "versioned": write_versioned,
    "tekken": write_tekken,
    "wordpiece": write_wordpiece,
    "merges": write_merges,
    "sentencepiece": write_sentencepiece,
    "tokenizer.model": lambda folder: write_sentencepiece(folder, "tokenizer.model", "LlamaTokenizer"),
    "bytes": lambda folder: write_class(folder, "ByT5Tokenizer", extra_ids=0),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tokenizer_is_the_one_that_transformers_makes_of_clean_files(bare, layout, encoding):
    LAYOUTS[layout](bare)
    theirs = transformers.AutoTokenizer.from_pretrained(bare)
    expected = theirs.encode(TEXT, add_special_tokens=False)
    for path in [*bare.glob("*.json"), *bare.glob("*.txt")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    before = {path: path.read_bytes() for path in bare.iterdir()}
    ours = load(bare)
    assert len(set(expected)) > 1 and ours.encode(TEXT, add_special_tokens=False) == expected
    assert (type(ours), ours.get_vocab()) == (type(theirs), theirs.get_vocab())
    assert {path: path.read_bytes() for path in bare.iterdir()} == before


def test_tekken_alone_starts_and_ends_a_text_with_mistrals_tokens(bare, force):
    write_tekken(bare)
    (bare / "chat_template.jinja").write_text("{{ bos_token + '[INST]' + messages[0].content + eos_token }}")
    assert prompt_of(bare, user("ab")) == [1, 3, 261, 2]
    assert prompt_of(bare, "ab ab") == [1, 261, 262]
    force([262, 2, 261])
    assert specloom.load(bare).generate("ab", 3).text == " ab"


def test_the_hub_id_chooses_the_class_where_it_does_in_transformers(bare):
    tiny.tokenizer().backend_tokenizer.save(str(bare / "tokenizer.json"))
    write_class(bare, "GPT2Tokenizer")
    assert type(load(bare)) is transformers.GPT2Tokenizer
    assert type(load_tokenizer(bare, "deepseek-ai/deepseek-coder-6.7b-base", False)) is transformers.TokenizersBackend


@pytest.mark.parametrize("name", ["LlamaTokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_config_with_no_vocabulary_is_no_tokenizer(bare, name):
    write_class(bare, name)
    assert load(bare) is None


def test_a_model_whose_unusual_tokenizer_cannot_be_read_takes_token_ids(bare, caplog):
    (bare / "tekken.json").write_text("{")
    assert prompt_of(bare, [7, 8]) == [7, 8]
    assert "tekken.json:1:2" in caplog.text and "must be token ids" in caplog.text


def write_template(folder, place, text):
    if place.endswith(".json"):
        tiny.edit_json(folder / place, chat_template=text)
    else:
        (folder / place).parent.mkdir(exist_ok=True)
        (folder / place).write_text(text)


PLACES = ["chat_template.jinja", "tokenizer_config.json", "chat_template.json", "processor_config.json"]


@pytest.mark.parametrize("first", range(len(PLACES)), ids=PLACES)
def test_the_first_place_that_has_a_template_gives_it(llama_folder, first):
    (llama_folder / "chat_template.jinja").unlink()
    for place in PLACES[first:]:
        write_template(llama_folder, place, place)
    assert prompt_of(llama_folder) == list(PLACES[first].encode())
    write_template(llama_folder, "additional_chat_templates/tool_use.jinja", "tools")
    assert prompt_of(llama_folder) == list(PLACES[first].encode())
    assert prompt_of(llama_folder, tools=[tool("f")], tool_choice="none") == list(b"tools")


@pytest.mark.parametrize("place", PLACES[:3])
def test_a_template_is_the_one_that_llama_cpps_converter_finds(llama_folder, place):
    (llama_folder / "chat_template.jinja").unlink()
    write_template(llama_folder, place, tiny.TEMPLATE)
    assert load(llama_folder).chat_template == SpecialVocab(llama_folder).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("place", [*PLACES, "additional_chat_templates/default.jinja"])
def test_a_template_gives_the_same_prompt_however_it_was_saved(llama_folder, place, encoding):
    (llama_folder / "chat_template.jinja").unlink()
    write_template(llama_folder, place, "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n")
    (llama_folder / place).write_text((llama_folder / place).read_text(), encoding, newline="\r\n")
    assert prompt_of(llama_folder) == list("éHi\n".encode())


def test_a_byte_order_mark_that_was_copied_into_a_config_is_not_text(llama_folder):
    (llama_folder / "chat_template.jinja").unlink()
    write_template(llama_folder, "tokenizer_config.json", "\ufeffa")
    assert prompt_of(llama_folder) == list(b"a")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("chat_template.jinja", POINTER, "chat_template.jinja is a Git LFS pointer"),
        ("chat_template.jinja", "é".encode("latin-1"), "chat_template.jinja:1: this is not UTF-8"),
        ("chat_template.jinja", "ab".encode("utf-16-le"), "chat_template.jinja is not UTF-8"),
        ("chat_template.jinja", b"a\n{% if %}", "cannot be compiled at line 2"),
        ("chat_template.json", b"{", "chat_template.json:1:2"),
        ("chat_template.json", b'{"chat_template": 3}', '"chat_template" must be text'),
        ("chat_template.json", json.dumps({"chat_template": {"rag": "a"}}).encode(), "named rag, but no default"),
    ],
    ids=range(7),
)
def test_a_damaged_template_is_refused_with_its_cause(llama_folder, name, content, words):
    (llama_folder / "chat_template.jinja").unlink()
    (llama_folder / name).write_bytes(content)
    with pytest.raises(SpecloomError, match=words):
        prompt_of(llama_folder)
