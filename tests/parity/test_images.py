"""The fuzzer finds a fault in a tower, a projector or the way in which the text takes an image, and says which."""

import shlex

import pytest

import specloom
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.fuzzing import Fuzzer
from support.specs import relative


@pytest.mark.parametrize(
    ("base", "fault", "stack", "layer"),
    [
        ("qwen3_vl", "layer: {mixer: {rope: {grid: {columns_first: true}}}}", "tower", 0),
        ("qwen3_vl", "patches: {positions: {lookup: nearest}}", "tower", None),
        ("qwen3_vl", "added: {inner: {activation: relu}}", "projector", None),
        ("qwen3_vl", "prompt: {rotary_axes: $remove}", "text", None),
        ("gemma3", "prompt: {both_ways: false}", "text", None),
    ],
)
def test_a_planted_fault_is_found_in_its_place(tmp_path, base, fault, stack, layer):
    spec = relative(tmp_path, base, f"vision: {{{fault}}}")
    report = specloom.fuzz(spec, examples=2, backend="reference")
    assert (report.failure.stack, report.failure.layer) == (stack, layer)
    assert f"the difference is in the {stack}" in str(report)
    case = Case.from_json(shlex.split(report.failure.replay)[-1])
    assert Fuzzer.of(spec).replay(case).failure.stack == stack


@pytest.mark.parametrize("model_type", ["idefics3", "llava", "mistral3"])
def test_the_tower_of_a_wrapper_passes(model_type):
    report = specloom.fuzz(model_type, examples=3)
    report.assert_passed()
    assert report.with_images == 3


def test_a_misspelt_key_of_a_tower_is_named(tmp_path):
    with pytest.raises(specloom.SpecloomError, match=r'mine.yaml:4: .*"merge"'):
        specloom.fuzz(relative(tmp_path, "gemma3", "vision: {patches: {merges: 2}}"), examples=1)
