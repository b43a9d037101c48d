"""`load(tokenizer=...)` and `--tokenizer`."""

import pytest

import specloom
from specloom import SpecloomError
from support import gguf_files, texts, tiny

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory, llama_reference):
    root = tmp_path_factory.mktemp("given")
    known = gguf_files.vocabulary()
    gguf_files.saved(root / "known.gguf", llama_reference, known)
    gguf_files.saved(root / "novel.gguf", llama_reference, known | {"tokenizer.ggml.pre": "novel"})
    tiny.tokenizer().save_pretrained(root / "folder")
    tiny.tokenizer().backend_tokenizer.save(str(root / "bare.json"))
    (root / "broken.json").write_text("{")
    (root / "empty").mkdir()
    return root


@pytest.mark.parametrize("given", ["folder", "folder/tokenizer.json", "bare.json", "known.gguf", "object", "backend"])
def test_it_takes_the_place_of_one_that_is_not_supported(files, llama_reference, caplog, given):
    objects = {"object": tiny.tokenizer(), "backend": tiny.tokenizer().backend_tokenizer}
    model = specloom.load(files / "novel.gguf", device="cpu", tokenizer=objects.get(given, files / given))
    prompt = tiny.tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert model.generate(MESSAGES, max_new_tokens=3).token_ids == tiny.greedy(llama_reference, prompt, 3)
    assert model.tokenizer.eos_token_id == tiny.END
    assert "tokenizer" not in caplog.text


def test_the_callers_object_is_not_changed(files):
    own = tiny.tokenizer()
    own.chat_template = None
    assert specloom.load(files / "novel.gguf", device="cpu", tokenizer=own).tokenizer.chat_template == tiny.TEMPLATE
    assert own.chat_template is None


def test_it_replaces_a_folders_damaged_tokenizer(files, tmp_path, llama_reference):
    llama_reference.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    model = specloom.load(tmp_path, device="cpu", tokenizer=files / "folder")
    assert model.tokenizer.encode("A<end>") == [65, tiny.END]
    with pytest.raises(SpecloomError, match="cannot have another tokenizer"):
        specloom.load(model, tokenizer=files / "folder")


def test_another_models_tokenizer_is_remarked_on(files, caplog):
    specloom.load(files / "novel.gguf", device="cpu", tokenizer=texts.merging(["a"], 256))
    assert "stand for other tokens" in caplog.text


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("empty", "empty holds no tokenizer"),
        ("broken.json", "broken.json"),
        ("absent.json", "there is no tokenizer file"),
        ("novel.gguf", "pre is 'novel'"),
        (7, "tokenizer must be a folder"),
    ],
)
def test_a_bad_one_is_refused(files, given, words):
    with pytest.raises(SpecloomError, match=words):
        specloom.load(files / "known.gguf", device="cpu", tokenizer=files / given if isinstance(given, str) else given)


def test_the_flag(files, cli, force):
    force([65, 66, tiny.END])
    assert cli("generate", files / "novel.gguf", "Hi", "--tokenizer", files / "folder").out.strip() == "AB"
