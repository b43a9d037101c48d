"""A converted checkpoint is the model that its plan gives at load, however the conversion was interrupted."""

import errno
import itertools
import json
import os
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import specloom
from specloom import SpecloomError
from specloom.engine.model import loaded_of
from specloom.tools.convert import conversion
from specloom.tools.convert.conversion import convert
from specloom.tools.convert.journal import Journal
from specloom.weights import transfer
from specloom.weights.readers.converted_folder import WEIGHTS
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from support import plans, tiny

IDS = tiny.tokens(9)
FROZEN = Path(__file__).with_name("format_1")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(ours, theirs, **options):
    a, b = specloom.load(ours, device="cpu", speculate=1), specloom.load(theirs, device="cpu", speculate=1, **options)
    assert (a.dtype, len(loaded_of(a).stacks)) == (b.dtype, len(loaded_of(b).stacks))
    assert all(torch.equal(plans.held(a, stack), plans.held(b, stack)) for stack in range(len(loaded_of(a).stacks)))
    assert torch.equal(tiny.logits(a, IDS), tiny.logits(b, IDS))


@pytest.fixture
def stopped(llama_folder, tmp_path, monkeypatch, cli):
    """The target of a conversion whose disk filled halfway, with what that printed."""
    calls, write = itertools.count(), os.pwrite

    def filling(*arguments):
        if next(calls) == 12:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(conversion, "SAVE_SECONDS", 0)
        patch.setattr(os, "pwrite", filling)
        return tmp_path / "my target", cli("convert", llama_folder, tmp_path / "my target", "--quantize", "int4")


@pytest.mark.parametrize(
    ("family", "plan"),
    [("qwen3_next", "experts=int4,head=nvfp4,embedding=bf16,mixer=fp8,int8"), ("qwen3_5_moe_text", "int4")],
)
def test_it_loads_as_the_source_does_with_the_same_plan(tmp_path, monkeypatch, family, plan):
    tiny.saved(source := tmp_path / "source", family, tie_word_embeddings=plan == "int4")
    plans.add_draft(source)
    before = contents(source)
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "SLICE", 500)
        convert(source, tmp_path / "target", plan)
    assert_same_weights(tmp_path / "target", source, quantize=plan)
    assert contents(source) == before


@pytest.mark.parametrize("draft", [False, True])
def test_norms_gain_their_one_once_however_often_they_are_converted(tmp_path, draft):
    reference = tiny.saved(tmp_path / "0", "qwen3_5_text")
    if draft:
        plans.add_draft(tmp_path / "0")
    convert(tmp_path / "0", tmp_path / "1")
    convert(tmp_path / "1", tmp_path / "2")
    assert (tmp_path / "1" / WEIGHTS).read_bytes() == (tmp_path / "2" / WEIGHTS).read_bytes()
    assert_same_weights(tmp_path / "2", tmp_path / "0")
    tiny.assert_same(tiny.logits(specloom.load(tmp_path / "2", device="cpu"), IDS), tiny.logits(reference, IDS))


def test_a_16_bit_source_keeps_its_type_and_a_role_its_own(llama_folder, tmp_path):
    tiny.edit_tensors(llama_folder, lambda tensors: {name: weight.half() for name, weight in tensors.items()})
    convert(llama_folder, tmp_path / "out", "attention=exact,head=fp32,int8")
    assert_same_weights(tmp_path / "out", llama_folder, quantize="attention=exact,head=fp32,int8")
    model, stored = specloom.load(tmp_path / "out"), load_file(tmp_path / "out" / WEIGHTS)
    assert stored["layers.0.mixer.attention.q.weight"].dtype == model.dtype == torch.float16
    assert loaded_of(model).stacks[0].head.weight.layout.dtype == torch.float32


def test_a_plan_narrows_a_quantised_source_and_never_widens_it(llama_folder, llama_reference, tmp_path, caplog):
    convert(llama_folder, tmp_path / "out", "attention=int4,int8")
    model = specloom.load(tmp_path / "out", device="cpu", quantize="attention=int8,mlp=int4,head=fp32")
    expected = plans.rounded(plans.rounded(llama_reference, **plans.everywhere("int8", attention="int4")), mlp="int4")
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(expected, IDS))
    assert "8 tensors (int4/32) are already as narrow" in caplog.text
    assert "6 tensors (int8/32) are quantised a second time" in caplog.text


def test_it_stands_alone_and_no_other_loader_takes_it(llama_folder, llama, tmp_path, cli):
    (spec := tmp_path / "mine.yaml").write_text("spec_version: 1\nmodel_type: mine\nextends: llama\n")
    tiny.edit_json(llama_folder / "generation_config.json", max_new_tokens=3)
    flags = "--spec", spec, "--set", "model_type=mine"
    assert cli("convert", llama_folder, tmp_path / "out", *flags).status == 0
    spec.unlink()
    shutil.rmtree(llama_folder)
    model = specloom.load(moved := (tmp_path / "out").rename(tmp_path / "moved"), device="cpu")
    chat = [{"role": "user", "content": "Hi"}]
    assert (model.model_type, model.generate(chat).token_ids) == ("mine", llama.generate(chat, 3).token_ids)
    assert "extends" not in (moved / "specloom.yaml").read_text()
    with pytest.raises(OSError, match="no file named"):
        transformers.LlamaForCausalLM.from_pretrained(moved)


def test_its_size_is_planned_from_its_own_tensors(llama_folder, tmp_path, cli, refused):
    convert(llama_folder, out := tmp_path / "out", "int4")
    report = json.loads(cli("check", out, "--json", "--max-batch-tokens", 1).out)
    assert report["storage"]["mlp"].keys() == {"int4"}
    # Too little for the float32 weights of its config.
    memory = report["weight_bytes"] + report["workspace_bytes"] + 100_000
    assert memory < 4 * report["parameters"] and specloom.load(out, device="cpu", memory=memory, max_batch_tokens=1)
    assert "--reference SOURCE" in refused("check", out, "--parity")
    (text := tmp_path / "text").write_text("Some words.")
    flags = "--parity", "--json", "--text", text, "--quantize"
    losses = cli("check", out, *flags, "exact", "--reference", llama_folder), cli("check", llama_folder, *flags, "int4")
    assert json.loads(losses[0].out)["parity"] == json.loads(losses[1].out)["parity"]


def test_format_1_opens_for_ever(backend):
    """The folder is never to be written again. Its logits are transformers', on the weights that it decodes to."""
    expected = json.loads(FROZEN.with_suffix(".json").read_text())
    model = specloom.load(FROZEN, device="cpu", backend=backend, speculate=1)
    tiny.assert_same(tiny.logits(model, expected["ids"])[-1], torch.tensor(expected["logits"]))
    assert len(loaded_of(model).stacks) == 2


@pytest.mark.parametrize(
    ("key", "old", "new", "words"),
    [
        ("specloom_format_version", "1", "2", "format version 2, but this specloom reads version 1. Upgrade"),
        ("specloom_format_version", "1", "", "has no format version"),
        ("packed", "{", "[", "its metadata does not add up"),
        ("packed", '"int4"', '"int7"', "the scheme of"),
        ("packed", '"int4"', '"int8"', "the shape of"),
        ("packed", "embedding.weight", "absent", "the scheme of absent"),
    ],
)
def test_other_metadata_is_refused(tmp_path, key, old, new, words):
    path = shutil.copytree(FROZEN, tmp_path / "copy") / WEIGHTS
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(FROZEN / WEIGHTS), path, metadata | {key: metadata[key].replace(old, new)})
    with pytest.raises(SpecloomError, match=words):
        specloom.load(path.parent)


def convert_until_killed(source, target, calls):
    """In a child that is killed after so many calls that change the disk, the last of them done by half."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        count = itertools.count(1)

        def fatal(name, call):
            def run(*arguments, **options):
                if next(count) == calls:
                    if name == "pwrite":
                        call(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments, **options)

            return run

        for name in ("pwrite", "fsync", "replace", "mkdir", "ftruncate", "unlink", "rmdir"):
            setattr(os, name, fatal(name, getattr(os, name)))
        convert(source, target, "int4")
        os._exit(0)
    finally:
        os._exit(1)


def test_kills_change_no_byte(tmp_path, monkeypatch):
    tiny.reference(num_hidden_layers=1).save_pretrained(source := tmp_path / "source", max_shard_size="50KB")
    monkeypatch.setattr(conversion, "SAVE_SECONDS", 0)
    convert(source, tmp_path / "whole", "int4")
    choices, target, states = random.Random(0), tmp_path / "target", set()
    # No run gets far enough to do all of the work, so this ends only if each goes on from the last.
    for calls in [1, 2, 3, 4, 6, 9, *(choices.randrange(20, 45) for _ in range(30))]:
        if (status := convert_until_killed(source, target, calls)) == 0:
            break
        assert status == -signal.SIGKILL
        if Journal(target).work.exists() and not Journal(target).finished:
            states.add(Journal(target).state().get("done"))
            with pytest.raises(SpecloomError, match=r"unfinished conversion\. To resume"):
                specloom.load(target)
    assert status == 0 and len(states) > 4 and contents(target) == contents(tmp_path / "whole")


def test_a_kill_while_tidying_leaves_a_model(llama_folder, tmp_path):
    target = tmp_path / "out"
    assert convert(llama_folder, target, "int8").written
    whole = contents(target)
    (Journal(target).work / "shards").mkdir(parents=True)
    assert specloom.load(target) and not convert(llama_folder, target, "int8").written
    assert contents(target) == whole and not Journal(target).work.exists()
    with pytest.raises(SpecloomError, match="holds a finished conversion by the plan 'default=int8'"):
        convert(llama_folder, target, "int4")


def test_a_full_disk_loses_nothing(llama_folder, stopped, tmp_path, cli, refused, monkeypatch):
    target, outcome = stopped
    assert outcome.status == 2 and "No space left on device. Nothing is lost." in outcome.err
    command = refused("generate", target, "Hi").partition("To resume it, run: specloom ")[2]
    names, read = set(), SafetensorsFiles.read
    monkeypatch.setattr(SafetensorsFiles, "read", lambda self, name, *rest: names.add(name) or read(self, name, *rest))
    assert command in outcome.err and cli(*shlex.split(command)).status == 0
    assert len(names) == 21 - 11  # one write went to the header
    convert(llama_folder, tmp_path / "whole", "int4")
    assert contents(target) == contents(tmp_path / "whole")


@pytest.mark.parametrize("name", ["weights.part", "receipts"])
@pytest.mark.parametrize("damage", ["zeroed", "halved", "missing"])
def test_earlier_work_that_is_damaged_is_done_again(llama_folder, stopped, tmp_path, caplog, name, damage):
    path = Journal(stopped[0]).work / name
    data = path.read_bytes()
    path.write_bytes(bytes(len(data)) if damage == "zeroed" else data[: len(data) // 2])
    if damage == "missing":
        path.unlink()
    convert(llama_folder, stopped[0], "int4")
    convert(llama_folder, tmp_path / "whole", "int4")
    assert contents(stopped[0]) == contents(tmp_path / "whole") and "is written anew" in caplog.text


def test_only_the_same_conversion_resumes(llama_folder, stopped, tmp_path, refused):
    target, _ = stopped
    before, backup = contents(target), shutil.copytree(llama_folder, tmp_path / "backup", copy_function=shutil.copy)
    command = "convert", llama_folder, target, "--quantize"
    assert "by the plan 'default=int4', not 'default=int8'" in refused(*command, "int8")
    assert "another config" in refused(*command, "int4", "--set", "rms_norm_eps=0.5")
    status = (llama_folder / "model.safetensors").stat()
    tiny.edit_tensors(llama_folder, lambda tensors: tensors["lm_head.weight"][0].zero_())
    os.utime(llama_folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "has changed" in refused(*command, "int4")
    assert contents(target) == before and convert(backup, target, "default=int4").written


def test_a_source_that_changes_meanwhile_spoils_nothing(llama_folder, tmp_path, monkeypatch):
    convert(llama_folder, tmp_path / "whole", "int8")
    path, calls = llama_folder / "model.safetensors", itertools.count()
    original = path.read_bytes()

    def meddling(*arguments):
        if next(calls) == 5:
            path.write_bytes(original[:9000] + bytes(len(original) - 9000))
        transfer.transfer(*arguments)

    monkeypatch.setattr(conversion, "SAVE_SECONDS", 0)
    monkeypatch.setattr(conversion, "transfer", meddling)
    with pytest.raises(SpecloomError, match=r"model\.safetensors changed while"):
        convert(llama_folder, tmp_path / "out", "int8")
    path.write_bytes(original)
    convert(llama_folder, tmp_path / "out", "int8")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_target_that_cannot_be_used_is_left_as_it_is(llama_folder, tmp_path, refused, monkeypatch):
    before = contents(tmp_path)
    assert "has other files in it" in refused("convert", llama_folder, llama_folder)
    assert "is not a folder" in refused("convert", llama_folder, llama_folder / "config.json")
    assert "cannot be written" in refused("convert", llama_folder, llama_folder / "config.json" / "below")
    assert "no format" in refused("convert", llama_folder, tmp_path / "out", "--quantize", "q4")
    with Journal(tmp_path / "out").claimed():
        assert "another conversion is writing" in refused("convert", llama_folder, tmp_path / "out")
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "of disk space, but 19.5 KiB is free" in refused("convert", llama_folder, tmp_path / "out")
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()


def test_values_beyond_fp16_are_refused(llama_folder, tmp_path):
    tiny.edit_tensors(llama_folder, lambda tensors: tensors["lm_head.weight"][0].fill_(1e5))
    with pytest.raises(SpecloomError, match=r"head\.weight has values too large for fp16"):
        convert(llama_folder, tmp_path / "out", "fp16")
