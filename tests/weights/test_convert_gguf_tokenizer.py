"""Writing a tokenizer to GGUF: its name there is found from what it does."""

import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import generate_merges

from specloom import SpecloomError
from specloom.engine.gguf.pretokenizers import pretokenizers
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.engine.gguf.vocabulary import GgufVocabulary
from specloom.tools.convert.gguf_tokenizer import tokenizer_metadata
from support import llama_cpp, texts, tiny

UNSEEN = texts.varied(150, seed=1)


def wrapped(core, **roles):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles)


def written(tokenizer, ends=(), name="m"):
    metadata = tokenizer_metadata(tokenizer, len(tokenizer) + 3, ends, name)
    return metadata, GgufVocabulary(metadata, name)


def published(name):
    return GgufVocabulary(
        GgufTensors([LocalFile(llama_cpp.source() / f"models/ggml-vocab-{name}.gguf")], name).metadata, name
    )


@pytest.fixture(scope="module")
def crossing():
    return texts.merging(texts.varied(600), 900).to_str()


@pytest.mark.parametrize(
    "rules", [each for each in pretokenizers() if not each.characters], ids=lambda each: each.names[0]
)
def test_each_pretokenizer_is_recognised(crossing, rules):
    core = Tokenizer.from_str(crossing)
    core.pre_tokenizer = rules.build()
    core.decoder = tiny.tokenizer().backend_tokenizer.decoder
    core.model.ignore_merges = rules.whole_words
    metadata, vocabulary = written(wrapped(core))
    found = next(each for each in pretokenizers() if metadata["tokenizer.ggml.pre"] in each.names)
    assert found.split == rules.split
    assert vocabulary.tokenizer()(UNSEEN).input_ids == [each.ids for each in core.encode_batch(UNSEEN)]


@pytest.mark.parametrize(("whole_words", "name"), [(True, "llama-bpe"), (False, "dbrx")])
def test_a_token_that_no_merge_makes_shows_whether_words_are_taken_whole(whole_words, name):
    own = tiny.tokenizer().backend_tokenizer
    ids = own.get_vocab(with_added_tokens=False) | {"Ġword": 256}
    core = Tokenizer(models.BPE(ids, [], ignore_merges=whole_words))
    core.pre_tokenizer = next(each for each in pretokenizers() if name in each.names).build()
    core.decoder = own.decoder
    assert written(wrapped(core))[0]["tokenizer.ggml.pre"] == name


def test_transformers_own_qwen2(crossing):
    model = json.loads(crossing)["model"]
    metadata, _ = written(transformers.Qwen2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]]))
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.normalizer.nfc"]) == ("qwen2", True)


def test_transformers_own_llama_gives_the_ids_of_its_published_file():
    theirs = published("llama-spm")
    ids = {text: token for token, text in enumerate(theirs.tokens)}
    scores = list(zip(theirs.tokens, theirs._list("scores", float), strict=True))
    metadata, ours = written(transformers.LlamaTokenizer(ids, generate_merges(ids, scores), add_bos_token=True))
    assert (metadata["tokenizer.ggml.model"], ours.types[:32000]) == ("llama", theirs.types)
    assert ours.tokenizer()(UNSEEN).input_ids == theirs.tokenizer()(UNSEEN).input_ids


@pytest.mark.parametrize("name", ["phi-3", "deepseek-coder"])
def test_a_published_file_is_written_again(name):
    theirs = published(name).tokenizer()
    samples = [*UNSEEN, "<|user|>\n Hi<|end|>\n"]
    assert written(theirs)[1].tokenizer()(samples).input_ids == theirs(samples).input_ids


def test_merges_that_scores_cannot_stand_for():
    """`abc` is made of `a` and `bc` only, so `ab` and `c` stay apart."""
    ids = {
        text: token
        for token, text in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "bc", "abc"])
    }
    core = Tokenizer(models.BPE(ids, [("a", "b"), ("b", "c"), ("a", "bc")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = transformers.GemmaTokenizer().backend_tokenizer.decoder
    core.add_special_tokens(["<bos>"])
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", len(ids))])
    metadata, vocabulary = written(wrapped(core))
    assert metadata["tokenizer.ggml.model"] == "gemma4"
    assert vocabulary.tokenizer().tokenize("abc c", add_special_tokens=True) == ["<bos>", "ab", "c", "▁", "c"]


def test_what_no_name_stands_for_is_refused(crossing):
    core = Tokenizer.from_str(crossing)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), core.pre_tokenizer])
    with pytest.raises(SpecloomError, match=r"no pre-tokenizer that behaves as that of m does.*--tokenizer"):
        written(wrapped(core))
    with pytest.raises(SpecloomError, match="is a WordLevel"):
        written(wrapped(Tokenizer(models.WordLevel({"a": 0}, "a"))))
    with pytest.raises(SpecloomError, match="only 100 rows"):
        tokenizer_metadata(tiny.tokenizer(), 100, (), "m")


def test_end_tokens_and_templates(caplog):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in ("<|im_end|>", "<stop>", "<halt>")])
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    ends = tokenizer.convert_tokens_to_ids(["<end>", "<other>", "<|im_end|>", "<stop>"])
    vocabulary = written(tokenizer, ends)[1]
    assert sorted(vocabulary.end_tokens()) == ends
    assert vocabulary.tokenizer().chat_template == tokenizer.chat_template
    assert not caplog.text
    written(tokenizer, [*ends, len(tokenizer) - 1])
    assert "<halt> will not end an answer" in caplog.text


def test_a_name_that_would_change_the_tokenizer_is_left_out():
    assert written(tiny.tokenizer(), name="mine")[0]["general.name"] == "mine"
    assert "general.name" not in written(tiny.tokenizer(), name="my-Phi3")[0]
