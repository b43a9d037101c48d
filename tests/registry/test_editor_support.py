"""`specloom schema`, and `specloom show --diagram`."""

import json

import jsonschema
import pytest

import specloom
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.registry.discovery import SHIPPED
from specloom.registry.export.diagram import draw
from specloom.registry.export.json_schema import spec_schema
from specloom.registry.language.document import read_document
from specloom.registry.language.tree import SUBLAYER_KEYS, plain
from specloom.registry.spec import load_spec


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(spec_schema())
    return jsonschema.Draft202012Validator(spec_schema())


def test_every_shipped_file_meets_the_schema(validator):
    problems = {
        path.name: next(validator.iter_errors(plain(read_document(path))), None) for path in SHIPPED.rglob("*.yaml")
    }
    assert {name: error.message for name, error in problems.items() if error} == {}


@pytest.mark.parametrize(
    "body",
    [
        {"layers": {}},
        {"config": {"default": {}}},
        {"norm": {"epsilon": 1}},
        {"layer": {"mixer": {"kv_head": 2}}},
        {"layer": {"mixer": {"block": "atention"}}},
        {"layer": {"mixer": {"block": "attention", "heads": "four"}}},
        {"layer": {"mixer": {"block": "attention", "experts": 4}}},
        {"layer": {"mixer": {"block": "attention", "rope": {"layout": "sideways"}}}},
    ],
)
def test_the_schema_rejects_mistakes(validator, body):
    assert not validator.is_valid({"spec_version": 1, **body})


def test_every_option_is_described(cli):
    definitions = json.loads(cli("schema").out)["$defs"]
    bare = [
        f"{name}.{key}"
        for name, own in definitions.items()
        for key, value in own.get("properties", {}).items()
        if not value.get("description")
    ]
    assert bare == []


def test_step_keys_are_those_of_a_step():
    assert set(SUBLAYER_KEYS) == SublayerOptions.model_fields.keys() - {"block"}


def test_the_diagram_shows_norms_and_tensors_in_order(cli):
    lines = [line.lstrip("│├└─ ") for line in cli("show", "gemma2", "--diagram").out.splitlines()]
    expected = [
        "norm before ← input_layernorm",
        "attention",
        "q ← self_attn.q_proj",
        "norm after ← post_attention_layernorm",
        "norm before ← pre_feedforward_layernorm",
        "gated_mlp",
        "norm after ← post_feedforward_layernorm",
        "final norm ← norm",
    ]
    assert [line for line in lines if line in expected] == expected


def test_every_type_has_a_diagram():
    for name in specloom.architectures():
        spec = load_spec(name)
        text = draw(spec)
        assert name in text.splitlines()[0]
        assert ("the residual rule is" if spec.tree.get("residual") else "add to the residual stream") in text
