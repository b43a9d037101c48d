"""Embeddings, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

import specloom
from specloom.engine.model import engine_of
from specloom.errors import CheckpointError, RequestError
from specloom.parity.reference import quietly, save, stock_reference
from support import tiny
from support.hub import downloaded
from support.serving import in_thread

TEXTS = ["A cat.", "", "Où est la gare? 駅はどこ", "  padded  <end> ", "Far too long a text. " * 300]
SIZES = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def saved(folder, model_type="bert", template=None, **changes):
    tokenizer = tiny.tokenizer()
    ends = [(name, tokenizer.convert_tokens_to_ids(name)) for name in ("<s>", "<end>")]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A <end>", special_tokens=ends)
    tokenizer.pad_token = "<end>"
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    with quietly():
        module = stock_reference(model_type).build({"model_type": model_type, **SIZES, **changes}, 0)
        save(module, folder)
    return module


def sentence_model(folder, pooling, *later, **options):
    """Written by sentence-transformers, around the model in `folder`."""
    text = modules.Transformer(str(folder), max_seq_length=40)
    model = SentenceTransformer(modules=[text, modules.Pooling(24, **pooling), *later], device="cpu", **options)
    model.save(str(folder / "sentence"), create_model_card=False)
    return folder / "sentence"


def assert_as_theirs(folder, texts=TEXTS, bound=1e-5, load=(), **options):
    model = specloom.load(folder, "float32", "cpu", **dict(load))
    theirs = SentenceTransformer(str(folder), device="cpu").encode(
        texts, convert_to_tensor=True, batch_size=1, **options
    )
    torch.testing.assert_close(model.embed(texts, **options), theirs, atol=bound, rtol=0)
    return model


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_dense_layers_and_prompts(tmp_path, include_prompt):
    saved(tmp_path)
    modes = ["weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]
    later = modules.Dense(144, 30), modules.Dense(30, 12, False, None, use_residual=True), modules.Normalize()
    prompts = {"prompts": {"query": "Find: ", "document": "Text: "}, "default_prompt_name": "document"}
    folder = sentence_model(tmp_path, {"pooling_mode": modes, "include_prompt": include_prompt}, *later, **prompts)
    for options in ({}, {"prompt_name": "query"}, {"prompt": "Mine "}):
        model = assert_as_theirs(folder, **options)
    short = model.embed(TEXTS, dimensions=5)
    torch.testing.assert_close(short, torch.nn.functional.normalize(model.embed(TEXTS)[:, :5]))
    assert model.embed([]).shape == (0, 12)
    with pytest.raises(RequestError, match='Did you mean "query"'):
        model.embed(TEXTS, prompt_name="querry")


@pytest.mark.parametrize("template", [None, "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<end>.{% endfor %}"])
def test_a_decoder_that_was_saved_with_no_head_pools_its_last_token_over_several_steps(tmp_path, template):
    saved(tmp_path, "qwen3", template, head_dim=8, num_key_value_heads=1)
    folder = sentence_model(tmp_path, {"pooling_mode": "lasttoken"}, modules.Normalize())
    model = assert_as_theirs(folder, load={"max_batch_tokens": 7}, prompt="Find: ")
    with pytest.raises(RequestError, match=r"Use model\.embed"):
        model.generate("a")


@pytest.mark.parametrize("model_type", ["modernbert", "llama"])
def test_a_checkpoint_with_no_such_files_gets_their_defaults(tmp_path, model_type):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    saved(tmp_path, model_type, max_position_embeddings=64, **tokens)
    assert_as_theirs(tmp_path)


def test_texts_are_packed_and_a_cut_is_told(tmp_path, caplog):
    saved(tmp_path, max_position_embeddings=50)
    model = specloom.load(tmp_path, max_batch_tokens=100)
    texts = ["a" * length for length in (3, 40, 11, 8, 200, 25)]
    vectors = model.embed(texts)
    assert engine_of(model).stepper.counts.steps == 2
    assert "1 of 6 texts were cut to the model's limit of 50 tokens" in caplog.text
    torch.testing.assert_close(vectors, torch.cat([model.embed(text) for text in texts]))
    torch.testing.assert_close(vectors, specloom.load(model, max_batch_tokens=4).embed(texts))


def test_an_encoder_called_on_a_padded_batch_gives_its_hidden_states(tmp_path):
    module = saved(tmp_path)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8], [9, 3, 0, 0]]), "token_type_ids": 1 - mask.flip(0)}
    ours = specloom.load(tmp_path)(**inputs, attention_mask=mask).last_hidden_state
    tiny.assert_same(ours[mask == 1], module(**inputs, attention_mask=mask).last_hidden_state[mask == 1].detach())


def test_files_that_ask_for_what_is_not_implemented_stop_only_embed(tmp_path, llama_folder):
    listed = [{"path": "", "type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "LSTM")]
    tiny.write_json(llama_folder / "modules.json", listed)
    model = specloom.load(llama_folder)
    assert len(model.generate([1, 2], 2, ignore_eos=True).token_ids) == 2
    with pytest.raises(CheckpointError, match="lists Transformer, LSTM"):
        model.embed([[1, 2]])


def test_the_command_the_server_and_a_converted_copy_give_the_same_vectors(tmp_path, cli, refused):
    saved(tmp_path)
    folder = sentence_model(tmp_path, {"pooling_mode": "cls"}, modules.Dense(24, 10), modules.Normalize())
    model = specloom.load(folder)
    texts = [TEXTS[0], TEXTS[-1]]
    expected = model.embed(texts).numpy()
    np.testing.assert_allclose([json.loads(line) for line in cli("embed", folder, *texts).out.splitlines()], expected)
    assert cli("convert", folder, tmp_path / "converted").status == 0
    assert cli("embed", tmp_path / "converted", *texts, "-o", tmp_path / "vectors.npy").status == 0
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected)
    assert "specloom embed" in refused("generate", folder, "a")
    with in_thread(model) as server:
        for options in ({}, {"encoding_format": "float"}):
            answer = server.client.embeddings.create(model="tiny", input=texts, **options)
            np.testing.assert_allclose([own.embedding for own in answer.data], expected, atol=1e-6)
        assert answer.usage.prompt_tokens == 8 + 40
        assert [getattr(own, "truncated", False) for own in answer.data] == [False, True]
        many = server.client.embeddings.create(model="tiny", input=[model.tokenizer.encode(texts[0])] * 300)
        np.testing.assert_allclose(many.data[-1].embedding, expected[0], atol=1e-5)
        bad = [[], [[300]], [[1] * 600], ["a"] * 2049, [{"a": 1}], 5]
        for body in [*({"input": given} for given in bad), {"input": "a", "dimensions": 11}]:
            assert server.http.post("/v1/embeddings", json=body).status_code == 400, body
        assert "/v1/embeddings" in server.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"],
)
def test_published_models(name):
    downloaded(name)
    transformers.logging.disable_progress_bar()
    assert_as_theirs(name, [*TEXTS, "A <pad> or a [PAD] in a text"], 1e-4)
