"""Residual rules: against transformers' own connections, in a draft head, from a plug-in, and misused."""

import re

import jsonschema
import pytest
import torch
import yaml

import specloom
from specloom.blocks import catalog
from specloom.blocks.stack.residual import Connection, Residual
from specloom.errors import SpecError
from specloom.kernels import ops
from specloom.registry.export.json_schema import spec_schema
from support import streams, tiny
from support.specs import relative


@pytest.mark.parametrize("rule", streams.MODELS)
def test_a_rule_is_its_reference(tmp_path, rule):
    specloom.fuzz(streams.spec(tmp_path, rule), streams.MODELS[rule], examples=2).assert_passed()


@pytest.mark.parametrize(
    ("body", "where"),
    [
        ("residual: {write_scale: 1.5}", (0, "mixer.residual", "write")),
        ("layer: {ffn: {activation: relu}}", (0, "ffn", "activation")),
    ],
)
def test_a_fault_among_streams_is_located(tmp_path, body, where):
    spec = streams.spec(tmp_path, "hyper_connections", body)
    failure = specloom.fuzz(spec, streams.HyperModel, examples=3, backend="reference").failure
    assert (failure.layer, failure.part, failure.inner) == where
    assert f"{spec}:4: {body}" in failure.spec_lines


def test_a_draft_head_has_streams_of_its_own(tmp_path):
    body = "weights: {safetensors: {draft: {residual: {norm: n, down: d, up: u}}}}"
    spec = relative(tmp_path, "qwen3_5_text", body)
    spec.write_text(spec.read_text().replace("extends: qwen3_5_text", "extends: [qwen3_5, parts/gated_streams]"))
    config = tiny.config("qwen3_5_text", hc_count=3, hc_lowrank=5)
    ids = tiny.tokens(7)
    with specloom.from_config(config, spec=spec, device="cpu", dtype="float32", speculate=2) as model:
        drafted = model.generate(ids, max_new_tokens=6, temperature=0)
        assert drafted.token_ids == tiny.greedy(model, ids, 6)
        assert model(torch.tensor([ids]), taps=[0]).taps[0].shape == (1, 7, 3 * 36)


class Spread(Connection):
    def forward(self, tracer, streams, branch):
        out = branch(streams[:, 0])
        for stream in streams.unbind(1):
            tracer.run(ops.Add(stream, out, stream))


class Copies(Residual):
    """Every stream is the plain one."""

    def connect(self, builder):
        return Spread()


def test_a_rule_may_be_the_users(tmp_path, monkeypatch):
    monkeypatch.setitem(catalog.registered, "copies", Copies)
    theirs = tiny.saved(tmp_path)
    ids = tiny.tokens(9)
    with specloom.load(tmp_path, spec=relative(tmp_path, "llama", "residual: {block: copies, streams: 3}")) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(theirs, ids))


HYPER = "residual: {block: hyper_connections, streams: 2}\n"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("residual: {block: hyper_conections}", 'Did you mean "hyper_connections"?'),
        ("residual: {block: attention}", 'there is no residual rule "attention"'),
        ("residual: {streams: 2}", "residual: it needs a block"),
        ("residual: {block: gated_streams, rank: 2, stream: 2}", 'Did you mean "streams"?'),
        ("residual: {block: alternating_updates, streams: 2, active: 2}", "must be one of the streams"),
        ("layer: {ffn: {block: gated_streams}}", "gated_streams is a residual rule"),
        ("layer: {ffn: {direct: true}}", "there is no residual rule to bypass"),
        ("layer: {ffn: {input: early}}", 'no earlier block provides "early"'),
        ("layer: {ffn: {input: {values: [stream, stream], join: side_by_side}}}", "cannot read several values"),
        (HYPER + "layer: {ffn: {skip_scale: 2}}", "skip_scale needs a plain sum"),
        (HYPER + "layer: {ffn: {direct: {stream: 2}}}", "there are only 2 streams"),
        (HYPER + "layer: {ffn: {direct: true, parallel: true}}", "must have the same `direct`"),
        (HYPER, 'weights.safetensors.residual gives no name for the tensor "projection"'),
    ],
)
def test_a_misuse_is_refused(tmp_path, body, words):
    with pytest.raises(SpecError, match=re.escape(words)):
        specloom.from_config(tiny.config(), spec=relative(tmp_path, "llama", body))


def test_the_editor_schema_knows_the_options_of_each_rule():
    validator = jsonschema.Draft202012Validator(spec_schema(installed=False))
    assert validator.is_valid(yaml.safe_load("spec_version: 1\n" + HYPER))
    assert not validator.is_valid(yaml.safe_load("spec_version: 1\n" + HYPER.replace("streams", "rank")))
