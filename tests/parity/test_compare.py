"""`check --parity` and `specloom.compare`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import specloom
from support import tiny
from support.specs import own_model, relative


def test_a_checkpoint_agrees_with_the_class_that_it_names(llama_folder, cli):
    outcome = cli("check", llama_folder, "--parity", "--json")
    report = json.loads(outcome.out)["parity"]
    assert (outcome.status, report["reference"]) == (0, "transformers.LlamaForCausalLM")
    assert list(report["errors"]) == ["embedding", "layer 0", "layer 1", "final_norm", "head"]
    assert report["tokens"] == 128 and 0 < report["errors"]["head"] <= 2e-4


def test_a_wrong_spec_is_located(llama_folder, tmp_path, cli):
    spec = relative(tmp_path, "llama", "layer: {ffn: {activation: relu if $layer else silu}}")
    outcome = cli("check", llama_folder, "--parity", "--spec", spec)
    assert outcome.status == 1
    assert "first divergence: layer 1, ffn" in outcome.out and "mine.yaml:4:" in outcome.out


class Shifted(transformers.LlamaForCausalLM):
    def forward(self, *arguments, **options):
        out = super().forward(*arguments, **options)
        out.logits = out.logits * 2
        return out


def test_a_subclass_saved_under_a_stock_type_does_not_pass_as_stock(llama_folder, tmp_path):
    tiny.edit_json(llama_folder / "config.json", architectures=["Shifted"])
    message = specloom.compare(llama_folder).failure.message
    assert "saved from Shifted, but the reference is transformers.LlamaForCausalLM" in message
    assert specloom.compare(llama_folder, reference=Shifted).failure.part == "head"
    specloom.compare(llama_folder, relative(tmp_path, "llama", "head: {scale: 2}"), Shifted).assert_passed()


def test_a_live_model_is_its_own_reference_and_is_not_changed():
    model = tiny.reference("qwen3_moe").bfloat16().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    specloom.compare(model).assert_passed()
    assert model.training and not any(inner._forward_hooks for inner in model.modules())
    assert all(x.dtype == before[name].dtype and torch.equal(x, before[name]) for name, x in model.state_dict().items())


def test_recorded_outputs_are_a_reference(llama_folder, llama_reference, tmp_path):
    ids, path = torch.tensor([tiny.tokens(20)]), tmp_path / "outputs.safetensors"
    out = llama_reference(ids, output_hidden_states=True)
    tensors = {"input_ids": ids, "logits": out.logits}
    tensors |= {f"hidden_states.{index}": x.clone() for index, x in enumerate(out.hidden_states)}
    save_file(tensors, path)
    specloom.compare(llama_folder, reference=path).assert_passed()
    failure = specloom.compare(
        llama_folder, relative(tmp_path, "llama", "layer: {ffn: {activation: relu}}"), path
    ).failure
    assert failure.layer == 0 and failure.errors["embedding"] == 0

    for damaged, words in (
        ({"input_ids": ids}, "must hold input_ids and logits"),
        (tensors | {"logits": out.logits[:, :5].clone()}, "one row for each"),
    ):
        save_file(damaged, path)
        with pytest.raises(specloom.SpecloomError, match=words):
            specloom.compare(llama_folder, reference=path)


def test_own_code_is_not_passed_over_for_the_stock_class(llama_folder):
    tiny.edit_json(llama_folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"})
    with pytest.raises(specloom.SpecloomError, match="its own modeling code"):
        specloom.compare(llama_folder)
    (llama_folder / "modeling_mine.py").write_text("from transformers import NoLongerThere\n")
    with pytest.raises(specloom.SpecloomError, match="cannot be imported under transformers"):
        specloom.compare(llama_folder, trust_remote_code=True)


def test_no_code_runs_without_the_flag(tmp_path, refused):
    folder, mark = own_model(tmp_path / "model"), tmp_path / "ran"
    (folder / "modeling_weft.py").write_text(f"open({str(mark)!r}, 'w')\n")
    assert "--trust-remote-code" in refused("new", folder, "-o", tmp_path / "weft.yaml")
    assert not mark.exists() and not (tmp_path / "weft.yaml").exists()
