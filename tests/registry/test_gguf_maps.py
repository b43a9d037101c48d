"""`weights.gguf` in a spec: who has one, how it is checked, and how a file finds it."""

import pytest

import specloom
from specloom import SpecloomError
from specloom.registry.spec import gguf_architectures, load_spec
from specloom.registry.validate.validation import validate
from support import gguf_files, tiny

MINE = "spec_version: 1\nmodel_type: mine\nextends: llama\n"


def test_a_relative_has_no_map_until_it_names_an_architecture(tmp_path):
    (tmp_path / "mine.yaml").write_text(MINE.replace("llama", "qwen3"))
    assert gguf_architectures(load_spec("qwen3").tree) == ["qwen3"]
    assert "gguf" not in load_spec(tmp_path / "mine.yaml").tree["weights"]


@pytest.mark.parametrize("spec", ["opt", "qwen3"])
def test_a_spec_without_the_map_says_so(tmp_path, llama_reference, refused, spec):
    path = gguf_files.saved(tmp_path / "m.gguf", llama_reference)
    assert f'{spec}.yaml has no map for GGUF files of the architecture "llama"' in refused(
        "check", path, "--spec", spec
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_a_shown_spec_reads_the_same_files(tmp_path, cli, family):
    theirs, spec = gguf_files.reference(family), tmp_path / "shown.yaml"
    spec.write_text(cli("show", family).out)
    model = specloom.load(gguf_files.saved(tmp_path / "m.gguf", theirs), device="cpu", spec=spec)
    tiny.assert_same(tiny.logits(model, [1, 2, 3]), tiny.logits(theirs, [1, 2, 3]))


def test_a_new_architecture_is_a_few_lines(tmp_path, llama_reference, refused):
    metadata, tensors = gguf_files.metadata_of(llama_reference.config), gguf_files.tensors_of(llama_reference)
    path = gguf_files.write(tmp_path / "m.gguf", "novel", metadata | {".colour": "red"}, tensors)
    spec = tmp_path / "specloom.yaml"
    spec.write_text(MINE + "weights: {gguf: {architecture: novel, inert: col*}}")
    beside = specloom.load(path, device="cpu")
    specloom.register(spec.rename(tmp_path / "mine.yaml"))
    for model in (beside, specloom.load(path, device="cpu")):
        assert model.model_type == "mine"
        tiny.assert_same(tiny.logits(model, [1, 2, 3]), tiny.logits(llama_reference, [1, 2, 3]))
    spec.write_text(MINE.replace("mine", "other") + "weights: {gguf: {architecture: novel}}")
    specloom.register(spec.rename(tmp_path / "other.yaml"))
    assert "both claim" in refused("check", path)


def mixer(text):
    return f"architecture: llama, names: {{layer: {{mixer: {{{text}}}}}}}"


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("inert: [colour]", 'needs the key "architecture"'),
        ("architecture: llama, nams: {}", 'Did you mean "names"'),
        ("architecture: llama, config: {head_dim: $a +}", "not a valid expression"),
        (mixer("permuted: {v: {swop: [2, 2]}}"), 'no option "swop". Did you mean "swap"'),
        (mixer("permuted: {v: {swap: [2, $heads]}}"), r"\$heads is not declared"),
        (mixer("permuted: {v: {swap: [2, 0]}}"), "0 will not do"),
        (mixer("permuted: v"), "a map from roles to changes"),
        (mixer("stored_as: {norm: squared}"), "must be one_plus or exp or negative_exp"),
    ],
)
def test_a_faulty_map_is_refused_with_its_line(tmp_path, rules, words):
    (tmp_path / "mine.yaml").write_text(MINE + f"weights: {{gguf: {{{rules}}}}}")
    with pytest.raises(SpecloomError, match=rf"mine.yaml:4: .*{words}"):
        validate(load_spec(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("permuted: {v: {swap: [2, 5]}}", "v has 48 entries, which are not runs of 10"),
        ("k+q: {name: attn_q, ungroup: 3}", "grouped or in pieces cannot be changed"),
        ("k+q: {name: attn_q, ungroup: 3, alternating: q}", "alternating must be the first roles"),
    ],
)
def test_changes_that_do_not_fit_the_model(tmp_path, llama_reference, refused, names, words):
    (tmp_path / "specloom.yaml").write_text(MINE + f"weights: {{gguf: {{{mixer(names)}}}}}")
    assert words in refused("check", gguf_files.saved(tmp_path / "m.gguf", llama_reference))
