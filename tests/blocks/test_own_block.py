"""Blocks that a script registers: the guide, their parts, and what a mistake in one is told."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, MixtralConfig

import specloom
from specloom.blocks import catalog
from specloom.errors import CheckpointError, SpecError
from specloom.experimental import Axis, Block, MixtureOfExperts, MoeOptions, ops

GUIDE = Path(__file__).resolve().parents[2] / "docs" / "own-block.md"
CONFIG = {"vocab_size": 37, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG |= {"intermediate_size": 20, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def forget_blocks(monkeypatch):
    monkeypatch.setattr(catalog, "registered", {})


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", GUIDE.read_text(), re.M | re.S):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        else:
            exec(text, names)
    assert sorted(catalog.registered) == ["moving_average", "value_residual"]
    # The proofs can fail.
    names["AveragingModel"].forward = lambda self, input_ids: self.head(self.table(input_ids))
    assert not specloom.fuzz("averaging.yaml", names["AveragingModel"], examples=2).passed


@pytest.mark.parametrize("title", ["A value residual", "A looped model"])
def test_a_model_of_the_guide_takes_under_forty_lines(title):
    section = GUIDE.read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    *ours, _reference = re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)
    assert 0 < len("".join(ours).splitlines()) < 40


def spec_with(folder, block, names="", options=""):
    specloom.register(block)
    (name,) = catalog.registered
    (folder / "mine.yaml").write_text(
        "spec_version: 1\nmodel_type: mine\nextends: mixtral\n"
        f"layer: {{ffn: {{block: {name}, {options}}}}}\n"
        f"weights: {{safetensors: {{layer: {{ffn: {{{names}}}}}}}}}\n"
    )
    return folder / "mine.yaml"


def line_of(block, text):
    lines, first = inspect.getsourcelines(block)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.fixture
def checkpoint(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(MixtralConfig(**CONFIG, initializer_range=0.3))
    model.save_pretrained(tmp_path)
    return model


class NormedExperts(Block):
    options_type = MoeOptions

    def __init__(self, options, builder):
        self.norm = builder.norm("inner_norm", Axis("hidden", 1, builder.hidden.size))
        self.experts = MixtureOfExperts(options, builder)

    def forward(self, tracer, x):
        return self.experts.forward(tracer, self.norm.forward(tracer, x))


EXPERTS = "norm: null, experts: 8, width: 20, activation: silu, router: {top_k: 2, renormalize: true}"
ROUTED = "router: block_sparse_moe.gate, "
ROUTED += "experts: {prefix: 'block_sparse_moe.experts.{expert}', gate: w1, up: w3, down: w2}"
NAMES = f"inner_norm: post_attention_layernorm, {ROUTED}"


def test_a_block_reuses_experts_and_a_norm(tmp_path, checkpoint):
    spec = spec_with(tmp_path, NormedExperts, NAMES, EXPERTS)
    ids = torch.tensor([[3, 9, 30, 4]])
    torch.testing.assert_close(specloom.load(tmp_path, spec=spec)(ids).logits, checkpoint(ids).logits)


def test_a_tensor_that_the_spec_or_the_checkpoint_lacks_is_traced_to_its_line(tmp_path, checkpoint):
    declared = re.escape(f"NormedExperts ({line_of(NormedExperts, 'inner_norm')})")
    with pytest.raises(SpecError, match=f'no name for the tensor "inner_norm".*{declared}'):
        specloom.load(tmp_path, spec=spec_with(tmp_path, NormedExperts, ROUTED, EXPERTS))
    spec = spec_with(tmp_path, NormedExperts, NAMES, EXPERTS)
    tensors = load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.post_attention_layernorm.weight"
    for changed in ({name: torch.ones(5)}, {}):
        kept = {key: value.clone() for key, value in tensors.items() if key != name}
        save_file(kept | changed, tmp_path / "model.safetensors")
        with pytest.raises(CheckpointError, match=f"(?s)post_attention_layernorm.*{declared}"):
            specloom.load(tmp_path, spec=spec)


class Sized(Block):
    def __init__(self, options, builder):
        self.state = builder.slot(3)

    def forward(self, tracer, x):
        return tracer.activate(ops.Activation(), x)


class Narrow(Sized):
    def forward(self, tracer, x):
        return x[:, :5]


class Forgetful(Sized):
    def forward(self, tracer, x):
        tracer.formula("double", lambda x: 2 * x, x)


class Undeclared(Sized):
    def forward(self, tracer, x):
        return tracer.linear(x, self.never_declared)


class Summing(Sized):
    def forward(self, tracer, x):
        return tracer.formula("total", lambda x: x.sum(1, keepdim=True), x)


class Unbroadcast(Sized):
    def forward(self, tracer, x):
        return tracer.formula("sum", lambda x: x + x[:, :5], x)


class GrowingState(Sized):
    def forward(self, tracer, x):
        return tracer.recur("last", lambda state, x: (x, x[-1]), self.state, x)


class BadConstructor(Sized):
    def __init__(self, options, builder):
        self.up = builder.matrix({"up": 64}, builder.hidden)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("block", "line", "cause"),
    [
        (Narrow, "def forward", r"returns the shape \[\d+, 5\], and not \[\d+, 12\]"),
        (Forgetful, "def forward", "returns NoneType, and not a tensor"),
        (Undeclared, "never_declared", "no attribute 'never_declared'"),
        (Summing, "total", r"returns the shape \[\d+, 1\], and not \[\d+, 12\]"),
        (Unbroadcast, "lambda", "RuntimeError"),
        (GrowingState, "last", r"as its state, returns the shape \[12\], and not \[3\]"),
        (BadConstructor, "matrix", "'int' object has no attribute 'size'"),
    ],
)
def test_a_mistake_is_reported_at_build_with_its_class_and_line(tmp_path, block, line, cause, device):
    with pytest.raises(SpecError, match=f"{re.escape(line_of(block, line))}: {block.__name__}.*{cause}"):
        specloom.from_config(CONFIG, spec=spec_with(tmp_path, block), device=device)


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (dict, "dict is not a specloom.experimental.Block"),
        (type("Half", (Block,), {"forward": Sized.forward}), "Half must define __init__"),
        (type("Loose", (Sized,), {"options_type": dict}), "options_type must be a subclass"),
        (type("GatedMLP", (Sized,), {}), 'the built-in block "gated_mlp"'),
    ],
)
def test_a_class_that_cannot_be_a_block_is_refused(block, cause):
    with pytest.raises(SpecError, match=cause):
        specloom.register(block)
    assert catalog.registered == {}


def test_registering_a_class_again_replaces_it(tmp_path):
    spec = spec_with(tmp_path, type("Mine", (Narrow,), {}))
    with pytest.raises(SpecError, match="returns the shape"):
        specloom.from_config(CONFIG, spec=spec, device="cpu")
    specloom.register(type("Mine", (Sized,), {}))
    assert specloom.from_config(CONFIG, spec=spec, device="cpu")([[1, 2]]).logits.isfinite().all()
