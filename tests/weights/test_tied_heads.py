"""Where the config ties the head to the embedding, what is stored decides, as it does in transformers."""

import json
import shutil

import pytest
import torch
import transformers

import specloom
from specloom.tools.convert.conversion import convert
from support import gguf_files, plans, tiny

IDS = tiny.tokens(7)
HEAD = "lm_head.weight"
TABLE = "model.embed_tokens.weight"


def assert_loads(source, reference, **options):
    model = specloom.load(source, "float32", "cpu", **options)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(reference, IDS))
    return model


def with_own_head(folder, family="llama"):
    """Only its last row differs, as that of an added token would."""
    model = tiny.saved(folder, family, tie_word_embeddings=True, num_key_value_heads=2)
    head = model.lm_head.weight.clone()
    head[-1] += 1
    tiny.edit_tensors(folder, lambda tensors: tensors | {HEAD: head})
    theirs = type(model).from_pretrained(folder, experts_implementation="eager").requires_grad_(False)
    assert theirs.config.tie_word_embeddings and torch.equal(theirs.lm_head.weight, head)
    return theirs


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_head_that_differs_is_used(tmp_path, caplog, cli, family):
    theirs = with_own_head(tmp_path, family)
    model = assert_loads(tmp_path, theirs)
    assert "stored head differs" in caplog.text and model.num_parameters == theirs.num_parameters()
    assert_loads(model, theirs)
    assert_loads(theirs, theirs)
    assert_loads(theirs.state_dict(), theirs, config=theirs.config)
    report = json.loads(cli("check", tmp_path, "--parity", "--json").out)
    assert report["parity"]["passed"] and report["parameters"] == theirs.num_parameters()
    for reference in (None, type(theirs)):
        specloom.compare(theirs, reference=reference).assert_passed()


def test_a_family_whose_flag_is_outside_its_text_config(tmp_path):
    theirs = with_own_head(tmp_path, "qwen3_5_text")
    text = json.loads((tmp_path / "config.json").read_text())
    tiny.write_json(
        tmp_path / "config.json", {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": text}
    )
    assert_loads(tmp_path, theirs)


def test_ranks_use_it_though_the_first_sees_no_difference(tmp_path):
    assert_loads(tmp_path, with_own_head(tmp_path), tensor_parallel=2).close()


def test_a_model_that_streams_its_experts_uses_it(tmp_path):
    assert_loads(tmp_path, with_own_head(tmp_path, "qwen3_moe"), expert_cache=2)


def test_a_gguf_file_that_stores_a_head_uses_it(tmp_path):
    theirs = gguf_files.reference("llama", tie_word_embeddings=True)
    theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.flip(0), requires_grad=False)
    tensors = gguf_files.tensors_of(theirs) | {"output.weight": theirs.lm_head.weight.data}
    path = gguf_files.write(tmp_path / "model.gguf", "llama", gguf_files.metadata_of(theirs.config), tensors)
    assert_loads(path, theirs)
    assert_loads(path, theirs, config_overrides={"tie_word_embeddings": True})
    convert(path, tmp_path / "out")
    assert_loads(tmp_path / "out", theirs)


def test_a_head_that_differs_only_by_its_precision(tmp_path):
    tiny.saved(tmp_path, tie_word_embeddings=True)
    tiny.edit_tensors(tmp_path, lambda tensors: tensors | {HEAD: tensors[TABLE], TABLE: tensors[TABLE].bfloat16()})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_loads(tmp_path, theirs.requires_grad_(False))


def test_it_is_quantised_and_converted_as_a_head(tmp_path):
    theirs = with_own_head(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "exact")
    assert_loads(tmp_path / "exact", theirs)
    assert_loads(tmp_path / "exact", theirs, spec="llama")
    convert(tmp_path / "source", tmp_path / "narrow", "head=int8")
    expected = plans.rounded(theirs, head="int8")
    assert_loads(tmp_path / "narrow", expected)
    assert_loads(tmp_path / "source", expected, quantize="head=int8")


def test_converting_from_the_hub_again_fetches_no_shard(hub, tmp_path):
    theirs = with_own_head(tmp_path / "source")
    theirs.save_pretrained(hub.folder, max_shard_size="60KB")
    shutil.copy(tmp_path / "source" / "config.json", hub.folder)
    convert("org/model", tmp_path / "out")
    hub.downloads.clear()
    assert not convert("org/model", tmp_path / "out").written and not hub.downloads
    assert_loads(tmp_path / "out", theirs)


@pytest.mark.parametrize("stored", [[TABLE], [HEAD], [TABLE, HEAD]], ids=" and ".join)
def test_one_table_however_it_is_stored(tmp_path, caplog, stored):
    model = tiny.saved(tmp_path / "source", tie_word_embeddings=True)

    def store(tensors):
        table = tensors.pop(TABLE)
        return tensors | {name: table.clone() for name in stored}

    tiny.edit_tensors(tmp_path / "source", store)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").requires_grad_(False)
    convert(tmp_path / "source", tmp_path / "out")
    for folder in ("source", "out"):
        assert assert_loads(tmp_path / folder, theirs).num_parameters == model.num_parameters()
    assert "differs" not in caplog.text
