"""The tokenizer, chat template, end tokens and sampling defaults of a GGUF file."""

import io

import pytest
import sentencepiece
import transformers
from gguf import TokenType

import specloom
from specloom import SpecloomError
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.engine.gguf.vocabulary import GgufVocabulary
from support import gguf_files, llama_cpp, tiny


def vocabulary(**settings):
    return GgufVocabulary({f"tokenizer.ggml.{key}": value for key, value in settings.items()}, "m.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "starcoder",
        "refact",
        "command-r",
        "deepseek-coder",
        "deepseek-llm",
        "falcon",
        "mpt",
        "gemma-4",
    ],
)
def test_the_vectors_of_llama_cpp(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = GgufVocabulary(GgufTensors([LocalFile(path)], name).metadata, name).tokenizer()
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]  # most files end with the separator
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("phi-3", {"</s>", "<|endoftext|>", "<|end|>"}),
    ],
)
def test_the_end_tokens_of_a_published_vocabulary(name, ends):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    found = GgufVocabulary(GgufTensors([LocalFile(path)], name).metadata, name)
    assert {found.tokens[token] for token in found.end_tokens()} == ends


def test_sentencepiece_against_its_own_library():
    lines, proto = [line for line in transformers.PreTrainedModel.__doc__.splitlines() if line], io.BytesIO()
    rules = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=proto, model_type="bpe", vocab_size=450, minloglevel=2, **rules
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()), range(450)
    ours = vocabulary(
        model="llama",
        tokens=[theirs.id_to_piece(token) for token in ids],
        scores=[theirs.get_score(token) for token in ids],
        token_type=[2, 3, 3] + [6 if theirs.is_byte(token) else 1 for token in ids[3:]],
    ).tokenizer()
    for text in [*lines, " ", "  the model", "model ", "\n the", "naïve 🦙", ""]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.encode("</s>the", add_special_tokens=False) == [2, *theirs.encode("the")]


LETTERS = ["<s>", "<think>", "a", "b", "1", "Ġ", "Ã", "©", "e", "Ì", "ģ", "11", "111", "1111", "ab", "bab", "eÌ"]


def small(pre, **settings):
    types, merges = [3, 4] + [1] * (len(LETTERS) - 2), ["1 1", "11 11", "11 1", "a b", "e Ì"]
    own = {"model": "gpt2", "pre": pre, "tokens": LETTERS, "token_type": types, "merges": merges, "bos_token_id": 0}
    return vocabulary(**own | settings).tokenizer()


@pytest.mark.parametrize(
    ("pre", "settings", "text", "tokens"),
    [
        ("gpt-2", {}, "1111 bab", "1111 Ġ b ab"),
        ("smollm", {}, "1111", "1 1 1 1"),
        ("llama-bpe", {}, "1111bab", "<s> 111 1 bab"),
        ("llama-bpe", {"add_bos_token": False, "add_eos_token": True, "eos_token_id": 0}, "a", "a <s>"),
        ("tekken", {}, "11bab", "<s> 1 1 bab"),
        ("qwen2", {"normalizer.nfc": True}, "11e\u0301<think>", "1 1 Ã © <think>"),
        ("qwen2", {}, "e\u0301", "e Ì ģ"),
        ("afmoe", {}, "1111 11111", "1 111 Ġ 11 111"),
        ("gpt-4o", {}, "1111", "111 1"),
        ("tiny_aya", {}, "1111 1111a", "1 111 Ġ 111 1 a"),
        ("glm4", {}, "bab", "bab"),
        ("qwen35", {}, "e\u0301", "eÌ ģ"),
    ],
)
def test_the_file_names_how_text_is_cut(pre, settings, text, tokens):
    tokenizer = small(pre, **settings)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == tokens.split()


def test_only_control_tokens_are_special_and_a_saved_copy_agrees(tmp_path):
    (tokenizer := small("llama-bpe")).save_pretrained(tmp_path)
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert each.encode("<think>1111<s>") == [0, 1, 12, 4, 0]
        assert each.decode([0, 1, 2], skip_special_tokens=True) == "<think>a"
        assert (each.bos_token_id, len(each)) == (0, len(LETTERS))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "pre is 'novel'"),
        ({"tokenizer.ggml.pre": None}, "pre is missing"),
        ({"tokenizer.ggml.model": "bert"}, "model is 'bert'"),
    ],
)
def test_an_unknown_tokenizer_is_never_guessed(tmp_path, llama_reference, caplog, changes, words):
    path = gguf_files.saved(tmp_path / "m.gguf", llama_reference, gguf_files.vocabulary() | changes)
    model = specloom.load(path, device="cpu")
    assert words in caplog.text
    assert "load(tokenizer=...)" in caplog.text
    assert model.tokenizer is None
    assert model.generate([1, 2], max_new_tokens=2).token_ids == tiny.greedy(llama_reference, [1, 2], 2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"merges": ["a z"]}, "merges has 'a z'"),
        ({"merges": ["b b"]}, "merges has 'b b'"),
        ({"token_type": [1]}, "token_type has 1 entries for 17 tokens"),
        ({"tokens": [1, 2]}, "tokens starts with 1"),
        ({"bos_token_id": "0"}, "bos_token_id is '0'"),
    ],
)
def test_a_damaged_vocabulary(settings, words):
    with pytest.raises(SpecloomError, match=words):
        small("gpt-2", **settings)


@pytest.mark.parametrize("end", [tiny.START, tiny.END, tiny.OTHER_END])
def test_every_end_token_stops_an_answer(tmp_path, llama_reference, force, end):
    metadata = gguf_files.vocabulary() | {"tokenizer.ggml.eot_token_id": tiny.OTHER_END}
    metadata["tokenizer.ggml.tokens"][tiny.START] = "<|im_end|>"
    model = specloom.load(gguf_files.saved(tmp_path / "m.gguf", llama_reference, metadata), device="cpu")
    force([65, 66, end, 67])
    done = model.generate("x", max_new_tokens=4)
    assert (done.text, done.finish_reason) == ("AB", "stop")


@pytest.mark.parametrize(
    ("tokens", "kind", "ends"),
    [
        ("<|end|> <|user|> <|endoftext|>", TokenType.CONTROL, "<|end|> <|endoftext|>"),
        ("<|end|> <|return|> <|call|> <|start|>", TokenType.CONTROL, "<|return|> <|call|>"),
        ("<|end|> <|flush|> <|calls|>", TokenType.CONTROL, "<|flush|> <|calls|>"),
        ("<|user|> <|assistant|> <|observation|>", TokenType.CONTROL, "<|user|> <|observation|>"),
        ("</s> [INST]", TokenType.CONTROL, "</s>"),
        ("</s> <end_of_turn>", TokenType.USER_DEFINED, "<end_of_turn>"),
        ("</s> <eos> <turn|> <|tool_response>", TokenType.CONTROL, "<eos> <turn|> <|tool_response>"),
        ("</s> <eos>", TokenType.NORMAL, ""),
    ],
)
def test_end_tokens_that_the_file_does_not_name_are_known_by_their_text(tokens, kind, ends):
    tokens = tokens.split()
    found = vocabulary(model="gpt2", tokens=tokens, token_type=[int(kind)] * len(tokens)).end_tokens()
    assert {tokens[token] for token in found} == set(ends.split())


def test_named_templates_and_sampling_defaults(tmp_path, llama_reference):
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    metadata = gguf_files.vocabulary() | sampling | {"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}
    model = specloom.load(gguf_files.saved(tmp_path / "m.gguf", llama_reference, metadata), device="cpu")
    messages, render = [{"role": "user", "content": "Hi"}], model.tokenizer.apply_chat_template
    assert render(messages, tokenize=False) == "<s>user:Hi<end>"
    assert render(messages, tools=[{"name": "add"}], tokenize=False) == "add"
    options = {"max_new_tokens": 8, "seed": 1}
    stated = model.generate(messages, temperature=0.6, top_k=20, top_p=0.95, **options).token_ids
    assert (
        model.generate(messages, **options).token_ids
        == stated
        != model.generate(messages, temperature=0, **options).token_ids
    )
