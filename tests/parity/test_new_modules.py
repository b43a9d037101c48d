"""`specloom new` on modules that no spec in its library has: the block comes from the catalog."""

import pytest
import torch
import transformers

from specloom.parity.configs.fields import read_fields
from specloom.parity.reference import find_reference, stock_reference
from specloom.parity.synthesize.config.formulas import learn_formula
from specloom.parity.synthesize.config.layer_rules import learn_rule
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.similarity import CodeSimilarity
from specloom.parity.synthesize.synthesis import synthesize_spec
from specloom.registry.language.expressions import evaluate
from specloom.registry.spec import load_spec


def from_llama(reference, path):
    return synthesize_spec(reference, path, SpecLibrary([load_spec("llama")]), examples=2, seconds=600)


def test_a_block_that_no_spec_uses_is_fitted_and_its_tied_sizes_are_found(tmp_path):
    path = tmp_path / "draft.yaml"
    from_llama(stock_reference("mamba2"), path).report.assert_passed()
    spec = load_spec(path)
    assert list(spec.tree["layer"]) == ["mixer"]
    mixer = spec.tree["layer"]["mixer"]
    assert (mixer["block"], mixer["state_size"], mixer["conv_taps"]) == ("state_space", "$state_size", "$conv_kernel")
    (rule,) = spec.schema.fuzz.values["head_dim"]
    assert "$expand" in rule and "$hidden_size" in rule


class Novel(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.cube = torch.nn.Parameter(torch.zeros(3, 5, 7, 2))
        self.square = torch.nn.Parameter(torch.zeros(hidden + 1, hidden + 2))

    def forward(self, x):
        return x * self.cube.mean() + self.square.mean()


class WithNovelMlp(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Novel(config.hidden_size)


def test_a_module_that_no_block_fits_is_named_and_the_rest_is_written(tmp_path):
    path = tmp_path / "draft.yaml"
    said = []
    library = SpecLibrary([load_spec("llama"), load_spec("mistral")])
    result = synthesize_spec(find_reference(WithNovelMlp, ""), path, library, 2, seconds=600, say=said.append)
    sentence = "No block matches model.layers.0.mlp (Novel): none has its tensors."
    assert not result.report.passed
    assert result.unmatched == [sentence]
    assert f"# {sentence}\n" in path.read_text()
    assert sum(text.startswith("starting from") for text in said) == 1
    assert load_spec(path).tree["layer"]["mixer"]["kv_heads"] == "$num_key_value_heads"


def test_a_modular_file_tells_which_spec_a_model_descends_from():
    specs = [load_spec(name) for name in ("gpt2", "mamba2", "mamba")]
    similarity = CodeSimilarity(stock_reference("falcon_mamba"), specs)
    assert [spec.model_type for spec in specs if similarity.descent(spec) > 0.5] == ["mamba"]


@pytest.mark.parametrize(
    ("model_type", "key", "formula"),
    [
        ("mamba", "time_step_rank", "ceil($hidden_size / 16)"),
        ("llama", "head_dim", "$hidden_size // $num_attention_heads"),
    ],
)
def test_the_formula_for_a_size_is_learned_from_the_config_class(model_type, key, formula):
    fields = read_fields(stock_reference(model_type), None)
    assert learn_formula(fields, key, vars(fields.config_class())) == formula


def test_a_rule_may_have_three_kinds_of_layer():
    rule = learn_rule(read_fields(stock_reference("lfm3"), None), "layer_types", "num_hidden_layers", {})
    kinds = [evaluate(rule, {"layer": layer}.get) for layer in range(24)]
    assert kinds == transformers.Lfm3Config().layer_types
