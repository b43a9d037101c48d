"""Reading a spec, `extends`, `show`, and what a faulty spec is told."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import specloom
from specloom.registry.discovery import SHIPPED
from specloom.registry.language.document import read_document, to_yaml
from specloom.registry.spec import load_spec
from specloom.registry.validate.validation import validate

HEADER = "spec_version: 1\nmodel_type: mine\nextends: llama\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9)
)


@pytest.fixture
def write(tmp_path):
    def file(text, name="mine.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return file


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("layre: {}", 4, 'Did you mean "layer"'),
        ("config:\n  default: {}", 5, 'Did you mean "defaults"'),
        ("layer:\n  mixer:\n    kv_head: 2", 6, 'no option "kv_head". Did you mean "kv_heads"?'),
        ("layer:\n  mixer:\n    heads: many", 6, '"many" will not do'),
        ("layer:\n  mixer:\n    heads: true", 6, "a number is needed"),
        ("layer:\n  mixer:\n    heads: $num_heads", 6, "$num_heads is not declared"),
        ("layer:\n  ffn:\n    block: gated_mpl", 6, 'Did you mean "gated_mlp"'),
        ("layer:\n  ffn:\n    norm: sideways", 6, "sideways"),
        ("layer:\n  ffn: 3", 5, "needs a block"),
        ("layer: [a]", 4, "must be a map"),
        ("norm: {eps: 1}\nnorm: {eps: 2}", 5, '"norm" is given twice, first on line 4'),
        ("weights:\n  safetensors:\n    embedding: 3", 6, "will not do"),
        ("norm:\n\teps: 1", 5, "spaces, not tabs"),
        ("norm: !!python/object/apply:os.getcwd []", 4, "takes no tags"),
        ("norm: &loop {a: *loop}", 4, "*loop"),
        ("norm: " + "[" * 40 + "]" * 40, 4, "nested deeper"),
        ("norm: " + "[" * 5000, 4, "nest"),
        (BOMB, 8, "limit of 20,000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_are_named_with_file_and_line(write, refused, body, line, words):
    message = refused("check", write(HEADER + body))
    assert f"mine.yaml:{line}: " in message and words in message, message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "one map of keys"),
        ("- a", "one map of keys"),
        ("model_type: mine", "spec_version"),
        ("spec_version: 2", "newer specloom"),
        ("spec_version: 1\nextends: llama", "no model_type"),
        (HEADER.replace("llama", "lama"), 'Did you mean "llama"'),
        (HEADER.replace("llama", "mine"), "cycle"),
        (HEADER.replace("llama", "x" * 300 + ".yaml"), "there is no spec or file"),
        (HEADER.replace("llama", '"a\\0.yaml"'), "there is no spec or file"),
    ],
    ids=lambda value: value[-24:],
)
def test_faulty_headers(write, refused, text, words):
    message = refused("check", write(text))
    assert "mine.yaml" in message and words in message, message


def test_a_cycle_of_extends(write, refused):
    write("spec_version: 1\nextends: mine.yaml", "other.yaml")
    message = refused("check", write(HEADER.replace("llama", "other")))
    assert "other.yaml:2: extends forms a cycle: mine.yaml -> other.yaml -> mine.yaml" in message


def test_extends_merges_maps_replaces_lists_and_removes_keys(write):
    write("spec_version: 1\nnorm: {eps: 0.1, zero_centered: true}\nlayer: {mixer: {bias: $remove}}", "first.yaml")
    write("spec_version: 1\nnorm: {eps: 0.2}", "second.yaml")
    body = "weights: {safetensors: {skip: [a]}}\nlayer: {ffn: {block: moe, experts: 3}}"
    tree = load_spec(write(HEADER.replace("llama", "[llama, first, second.yaml]") + body)).tree
    assert tree["norm"] == {"block": "rms_norm", "eps": 0.2, "zero_centered": True}
    assert tree["weights"]["safetensors"]["skip"] == ["a"]
    assert list(tree["layer"]) == ["mixer", "ffn"]
    assert tree["layer"]["ffn"] == {"norm": "before", "block": "moe", "experts": 3}
    assert "bias" not in tree["layer"]["mixer"] and "bias" in load_spec("llama").tree["layer"]["mixer"]
    assert tree["model_type"] == "mine" and "architectures" not in tree


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ordinary_files(tmp_path, encoding):
    text = "---\n" + (SHIPPED / "qwen3.yaml").read_text() + "# café\n...\n"
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", "  \r\n").encode(encoding))
    tree = load_spec(tmp_path / "a.yaml").tree
    assert tree == load_spec("qwen3").tree and tree["config"]["defaults"]["rms_norm_eps"] == 1e-6


def test_no_break_spaces_are_spaces(tmp_path):
    (tmp_path / "a.yaml").write_text((SHIPPED / "qwen3.yaml").read_text().replace(" ", "\xa0"), "utf-8")
    assert load_spec(tmp_path / "a.yaml").tree == load_spec("qwen3").tree


def test_an_edited_file_is_read_again(write):
    for eps in range(1, 10):
        assert load_spec(write(HEADER + f"norm: {{eps: {eps}}}")).tree["norm"]["eps"] == eps


@pytest.mark.parametrize("model_type", specloom.architectures())
def test_show_prints_an_equal_spec_that_stands_alone(cli, write, model_type):
    shown, original = load_spec(write(cli("show", model_type).out)), load_spec(model_type)
    validate(shown)
    assert "extends" not in read_document(shown.path)
    assert {key: json.dumps(value) for key, value in shown.tree.items()} == {
        key: json.dumps(value) for key, value in original.tree.items()
    }


WORDS = st.sampled_from(["true", "No", "1e-6", "1_0", "~", "", "a: b", "x[0]", "*a", "$a # b", "é", "0x1"])
LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | WORDS


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=12))
@example(["a", 1])
@example({"<<": 1, "=": "="})
def test_written_yaml_reads_back(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("yaml") / "a.yaml"
    path.write_text(to_yaml({"first": 1, "key": value}), "utf-8")
    assert json.dumps(read_document(path)) == json.dumps({"first": 1, "key": value})
