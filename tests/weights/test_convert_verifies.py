"""`convert` reports success over a finished target only if the target is whole."""

import itertools
import json
import os

import pytest

import specloom
from specloom.tools.convert import side_files
from specloom.tools.convert.conversion import convert
from specloom.weights.readers.converted_folder import RECORD, WEIGHTS
from support import tiny


def as_first_released(target):
    """Such a record has no checksums."""
    record = json.loads((target / RECORD).read_text())
    tiny.write_json(target / RECORD, {key: record[key] for key in ("plan", "source", "layout")})


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 2),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "missing": os.unlink,
    "altered": flip_a_bit,
}


@pytest.fixture(params=["with checksums", "without"])
def target(request, llama_folder, tmp_path):
    convert(llama_folder, tmp_path / "out", "int4")
    if request.param == "without":
        as_first_released(tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json", "chat_template.jinja"])
def test_damage_is_named_and_left_as_it_is(llama_folder, target, refused, name):
    whole = (target / name).read_bytes()
    for damage in DAMAGE.values():
        damage(target / name)
        before = {path: path.read_bytes() for path in target.iterdir()}
        message = refused("convert", llama_folder, target, "--quantize", "int4")
        assert name in message and "damaged" in message and "delete it" in message
        assert {path: path.read_bytes() for path in target.iterdir()} == before
        (target / name).write_bytes(whole)
    (target / "README.md").write_text("The user's own.")
    assert not convert(llama_folder, target, "int4").written


@pytest.mark.parametrize("name", [RECORD, "specloom.yaml"])
@pytest.mark.parametrize("text", [None, "{}"])
def test_a_lost_record_or_spec(llama_folder, target, refused, name, text):
    (target / name).unlink()
    if text:
        (target / name).write_text(text)
    assert name in refused("convert", llama_folder, target, "--quantize", "int4")


def test_a_write_that_the_disk_loses_is_no_success(llama_folder, tmp_path, monkeypatch, refused):
    calls = itertools.count()
    write = os.pwrite
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *call: len(call[1]) if next(calls) == 9 else write(*call))
        assert "does not read back as it was written" in refused("convert", llama_folder, tmp_path / "out")
    assert "unfinished conversion" in refused("generate", tmp_path / "out", "Hi")
    assert convert(llama_folder, tmp_path / "out", "exact").written
    convert(llama_folder, tmp_path / "whole", "exact")
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


def test_the_same_spec_in_other_words_is_the_same_conversion(llama_folder, target, tmp_path, refused):
    start = "spec_version: 1\nmodel_type: llama\nextends: llama\n"
    (tmp_path / "same.yaml").write_text(start + "config: {defaults: {rms_norm_eps: 0.5}}\n")
    (tmp_path / "other.yaml").write_text(start + "norm: {eps: 0.5}\n")
    assert not convert(llama_folder, target, "int4", str(tmp_path / "same.yaml")).written
    command = "convert", llama_folder, target, "--quantize", "int4"
    assert "specloom.yaml differs" in refused(*command, "--spec", tmp_path / "other.yaml")
    assert "config.json differs" in refused(*command, "--set", "rms_norm_eps=0.5")


def test_a_target_from_before_a_file_was_copied_is_accepted(llama_folder, tmp_path, monkeypatch, caplog):
    (llama_folder / "processor_config.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(side_files, "_COPIED", ("tokenizer*.json", "chat_template.*"))
        convert(llama_folder, tmp_path / "out")
    with pytest.raises(specloom.SpecloomError, match=r"processor_config\.json is missing"):
        convert(llama_folder, tmp_path / "out")
    as_first_released(tmp_path / "out")
    assert not convert(llama_folder, tmp_path / "out").written
    assert "without the source's processor_config.json" in caplog.text
