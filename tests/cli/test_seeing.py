"""show --svg, diff, and what check says a token costs."""

import json
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import specloom
from support import tiny


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def written(folder, name, *arguments, **changes):
    tiny.write_json(folder / name, tiny.config(*arguments, **changes))
    return folder / name


def test_a_picture_has_the_pattern_and_each_kind_of_layer(tmp_path, cli):
    kinds = ["linear_attention", "linear_attention", "full_attention"]
    config = written(tmp_path, "config.json", "qwen3_next", layer_types=kinds, num_hidden_layers=3)
    assert cli("show", config, "--svg", tmp_path / "out.svg").status == 0
    shown = texts((tmp_path / "out.svg").read_text())
    assert [text for text in shown if len(text) == 1 and text != "+"] == ["A", "A", "B", "A", "B"]
    assert {"mixer: gated_delta_net", "mixer: attention", "ffn: moe", "2 layers: 0-1", "layer 2"} <= set(shown)
    assert "experts 5, width 22" in " ".join(shown)
    assert specloom.from_config(config)._repr_svg_() == (tmp_path / "out.svg").read_text()


def test_a_spec_with_no_config_is_drawn_and_its_words_stay_text(tmp_path, cli, refused):
    spec = 'spec_version: 1\nmodel_type: mine\nextends: llama\nlayer: {ffn: {output: "<b>&"}}\n'
    (tmp_path / "mine.yaml").write_text(spec)
    assert cli("show", tmp_path / "mine.yaml", "--svg", tmp_path / "out.svg").status == 0
    shown = " ".join(texts((tmp_path / "out.svg").read_text()))
    assert "only examples" in shown and "output <b>&" in shown
    assert "cannot be written" in refused("show", "llama", "--svg", tmp_path / "absent" / "out.svg")


def rows(cli, *arguments):
    return [tuple(row.values()) for row in json.loads(cli("diff", *arguments, "--json").out)["differences"]]


def test_two_configs_differ_in_options_and_not_in_keys(tmp_path, cli):
    first = written(tmp_path, "a.json")
    assert rows(cli, first, written(tmp_path, "b.json", "qwen3", num_hidden_layers=3, intermediate_size=60)) == [
        ("model", "layers", "2", "3"),
        ("mixer: attention", "qk_norm", "none", "yes"),
        ("ffn: gated_mlp", "width", "52", "60"),
    ]
    same = written(tmp_path, "c.json", rope_theta=10000.0, hidden_act="swish", use_cache=False)
    assert "have the same blocks and options" in cli("diff", first, same).out
    sparse = written(tmp_path, "d.json", "qwen3_moe", mlp_only_layers=[0])
    assert ("ffn", "block", "gated_mlp", "gated_mlp in 0; moe in 1") in rows(cli, first, sparse)


def test_two_types_differ_in_what_a_config_can_set(cli):
    found = rows(cli, "llama", "granite")
    assert ("ffn", "branch_scale", "1", "1 ($residual_multiplier)") in found
    assert "width" not in [row[1] for row in rows(cli, "llama", "qwen3")]


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_tokens_costs_are_those_that_torch_counts(tmp_path, cli, model_type):
    model = tiny.saved(tmp_path, model_type, tie_word_embeddings=True)
    found = json.loads(cli("check", tmp_path, "--json").out)
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([[1]]))
    assert found["flops_per_token"] == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    idle = sum(own[2:].numel() for name, own in model.named_parameters() if ".experts." in name)
    assert found["active_parameters"] == model.num_parameters() - idle
