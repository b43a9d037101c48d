"""Each pre-tokenizer against llama.cpp's compiled one, where llama-cpp-python is installed."""

import json
import re

import pytest

from specloom.engine.gguf.pretokenizers import pretokenizers
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.engine.gguf.vocabulary import GgufVocabulary
from support import gguf_files, llama_cpp, texts

compiled = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
# Its logger fails on a token that llama.cpp cuts short.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

# Text that llama.cpp cuts otherwise than the models' own patterns do.
CASE_BEYOND_ASCII = r"[^\W\d_][ÉМ]|[^\x00-\x7f][A-Z]|[ÉР][a-z]|[\u0300-\u036f\u0900-\u097f]"
ANY_CASE = CASE_BEYOND_ASCII + r"|[^\W\d_A-Z][A-Z]"
DIGITS_AFTER_TEXT = r"\D[\d½]|½"
APPROXIMATED = {
    "tekken pixtral tekken-num3 gpt-4o llama4 kanana2 talkie minimax-m2 inkling2": CASE_BEYOND_ASCII,
    "kimi-k2 youtu flint": ANY_CASE,
    "tiny_aya cohere2moe": rf"{ANY_CASE}|{DIGITS_AFTER_TEXT}|\d[^\W\d]",
    "afmoe": DIGITS_AFTER_TEXT,
    "superbpe": "[٣½]",
    "deepseek-coder deepseek-llm": "\u3000",
}


def differences(path, samples):
    vocabulary = GgufVocabulary(GgufTensors([LocalFile(path)], "m").metadata, "m")
    ours = vocabulary.tokenizer()
    settings = compiled.llama_model_default_params()
    settings.vocab_only = True
    model = compiled._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    assert all(compiled.llama_vocab_is_eog(model.vocab, token) for token in vocabulary.end_tokens())
    return [text for text in samples if ours.encode(text) != model.tokenize(text.encode(), True, True)]


@pytest.fixture(scope="module")
def crossing():
    model = json.loads(texts.merging(texts.varied(3000), 4000).to_str())["model"]
    tokens = [*model["vocab"], "<s>"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * len(model["vocab"]) + [3],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": len(tokens) - 1,
    }


@pytest.mark.parametrize("name", [name for each in pretokenizers() if not each.characters for name in each.names])
def test_a_byte_level_pretokenizer(tmp_path, crossing, name):
    avoided = [pattern for names, pattern in APPROXIMATED.items() if name in names.split()]
    samples = [text for text in texts.varied(600) if not any(re.search(pattern, text) for pattern in avoided)]
    path = gguf_files.write(tmp_path / "m.gguf", "llama", crossing | {"tokenizer.ggml.pre": name}, {})
    assert len(samples) > 150
    assert differences(path, samples) == []


@pytest.mark.parametrize(
    ("name", "changes", "added"),
    [
        ("llama-spm", {}, ["<s>", "</s>"]),
        ("llama-spm", {"tokenizer.ggml.add_space_prefix": False}, ["<s>"]),
        ("phi-3", {"general.name": "Phi-3 Mini"}, ["<|user|>", "<|end|>", "<|endoftext|>"]),
        ("gemma-4", {}, ["<|turn>", "<turn|>", "<|channel>", "\n" * 40]),
        (
            "gemma-4",
            {
                "tokenizer.ggml.model": "gpt2",
                "tokenizer.ggml.pre": "sarvam-moe",
                "tokenizer.ggml.metaspace.prepend_scheme": "first",
            },
            ["<turn|>"],
        ),
    ],
)
def test_a_vocabulary_of_characters(tmp_path, name, changes, added):
    own = GgufTensors([LocalFile(llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf")], name).metadata
    metadata = {key: value for key, value in own.items() if key.startswith("tokenizer.")} | changes
    path = gguf_files.write(tmp_path / "m.gguf", "llama", metadata, {})
    parts = [
        part for part in texts.PARTS if part not in ("\u00a0", "\u3000") or name != "phi-3"
    ]  # it strips only ASCII
    assert differences(path, texts.varied(600, parts + added * 3)) == []
