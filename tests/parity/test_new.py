"""`specloom new`. A type's own spec, and those that extend it, are hidden from the search."""

import pytest
import torch
import transformers

import specloom
from specloom.parity.configs.fields import read_fields
from specloom.parity.reference import find_reference, stock_reference
from specloom.parity.synthesize.config.key_roles import synonyms
from specloom.parity.synthesize.config.layer_rules import learn_rule
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.search import Search
from specloom.parity.synthesize.similarity import CodeSimilarity
from specloom.parity.synthesize.starts import starting_tree
from specloom.parity.synthesize.synthesis import synthesize_spec
from specloom.registry.spec import load_spec
from support import tiny
from support.depth import DEEP
from support.specs import own_model, relative

SIX = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen2_moe", "mixtral"] if DEEP else ["qwen2", "mixtral"])
def test_a_spec_is_synthesized_from_six_specs_alone(tmp_path, model_type):
    library = SpecLibrary([load_spec(name) for name in SIX])
    result = synthesize_spec(stock_reference(model_type), tmp_path / "draft.yaml", library, examples=25, seconds=600)
    result.report.assert_passed()
    assert result.refused == result.assumed == []


class Switched(transformers.LlamaForCausalLM):
    """Its rotary pairs are reversed, but only under a flag that no spec connects with them."""

    def __init__(self, config):
        super().__init__(config)
        if config.mlp_bias:
            self.model.rotary_emb.register_forward_hook(lambda _, __, out: (out[0], -out[1]))


def test_an_edit_is_made_to_depend_on_the_key_that_needs_it(tmp_path):
    path = tmp_path / "draft.yaml"
    result = synthesize_spec(
        find_reference(Switched, ""), path, SpecLibrary([load_spec("llama")]), examples=3, seconds=600
    )
    result.report.assert_passed()
    assert result.refused == []
    assert load_spec(path).tree["layer"]["mixer"]["rope"]["reversed"] == "$mlp_bias"
    assert "gguf" not in path.read_text()


@pytest.mark.parametrize("model_type", ["arcee", "llama"])
def test_what_the_base_refuses_or_assumes_is_kept_only_for_its_own_code(tmp_path, model_type):
    body = "config: {fixed: {add_cross_attention: false}, constraints: {$hidden_size < 50: small}}"
    base = load_spec(relative(tmp_path, "llama", body + "\nfuzz: {assume: {$hidden_size > 30: large}}"))
    path = tmp_path / "draft.yaml"
    result, own = (
        synthesize_spec(stock_reference(model_type), path, SpecLibrary([base]), examples=1),
        model_type == "llama",
    )
    result.report.assert_passed()
    assert (result.refused, result.assumed) == (["add_cross_attention"] * own, ["$hidden_size > 30"] * own)


def synthesized_from(tmp_path, model_type, *bases):
    path, library = tmp_path / "draft.yaml", SpecLibrary([load_spec(name) for name in bases])
    result = synthesize_spec(stock_reference(model_type), path, library, examples=2, seconds=600)
    result.report.assert_passed()
    return load_spec(path).tree


def test_an_edit_is_kept_to_the_layers_that_a_list_marks(tmp_path):
    tree = synthesized_from(tmp_path, "smollm3", "qwen2")
    assert tree["layer"]["mixer"]["rope"]["match"] == "$no_rope_layers[$layer] == 0"
    assert "$no_rope_layer_interval" in tree["config"]["per_layer"]["no_rope_layers"]


def test_a_norm_between_a_block_s_matrices_is_not_taken_for_a_sublayer_s(tmp_path):
    mixer = synthesized_from(tmp_path, "bitnet", "llama")["layer"]["mixer"]
    assert (mixer["norm"], mixer["out_norm"]) == ("before", True)


def test_shared_code_finds_the_nearest_spec_and_the_options_that_it_lacks():
    library = SpecLibrary([load_spec(name) for name in ("llama", "gptj", "granite", "granite_swa", "mixtral", "qwen3")])
    llama, gptj = library.specs[:2]
    assert min(library.specs, key=CodeSimilarity(stock_reference("codegen"), library.specs).distance) is gptj
    code_diff = CodeSimilarity(stock_reference("hyperclovax"), library.specs).code_diff(llama)
    assert code_diff.in_favour(library.users["mixer", "branch_scale", ""]) == 1


@pytest.mark.parametrize(
    ("model_type", "kind", "rule"),
    [("gpt_neox", "derived", "$rotary_pct"), ("minimax_m2", "defaults", "$rotary_dim and $rotary_dim / $head_dim")],
)
def test_the_config_class_tells_which_key_sets_the_rotary_fraction(model_type, kind, rule):
    base = load_spec("llama")
    search = Search(stock_reference(model_type), model_type, SpecLibrary([base]), 0, None, print)
    assert starting_tree(search.fitter, base, model_type, "Any", False)["config"][kind]["partial_rotary_factor"] == rule


def test_a_fraction_that_follows_the_sizes_is_no_default_and_a_further_setting_is_drawn():
    base = load_spec("deepseek_v3")
    search = Search(
        stock_reference("mistral4"), "mistral4", SpecLibrary([base, load_spec("ministral3")]), 0, None, print
    )
    tree = starting_tree(search.fitter, base, "mistral4", "Any", False)
    settings = tree["config"]["if_null"]["rope_parameters"]
    assert settings["rope_type"] == "yarn" and "partial_rotary_factor" not in settings
    assert "llama_4_scaling_beta" in tree["fuzz"]["values"]["rope_parameters"][0]


def test_the_config_class_tells_of_another_spelling():
    assert synonyms(read_fields(stock_reference("bloom"), None), {}) == {"n_embed": "hidden_size"}


def test_a_spec_and_its_descendants_are_hidden():
    left = {spec.model_type for spec in SpecLibrary.registered(without=["qwen3_5_text"]).specs}
    assert "qwen3" in left and not left & {"qwen3_5", "qwen3_5_moe", "qwen3_next"}


def test_a_model_with_its_own_code_names_and_keys(tmp_path, cli):
    folder = own_model(tmp_path / "weft")
    spec = folder / "specloom.yaml"
    outcome = cli("new", folder, "-o", spec, "--trust-remote-code", "--examples", 25, "--seconds", 600)
    assert outcome.status == 0, outcome.out
    aliases = load_spec(spec).schema.config.aliases
    assert (aliases["num_attention_heads"], aliases["num_key_value_heads"]) == (["readers"], ["writers"])
    assert cli("fuzz", spec, "--reference", folder, "--trust-remote-code", "--examples", 5, "--seed", 9).status == 0
    checked = cli("check", folder, "--parity", "--trust-remote-code")
    assert checked.status == 0 and "passed against modeling_weft.WeftForCausalLM" in checked.out


class Adapted(transformers.LlamaForCausalLM):
    """It reads a tensor that no block has, and holds one that it never reads."""

    def __init__(self, config):
        super().__init__(config)
        self.model.adapter = torch.nn.Linear(5, 3, bias=False)
        self.model.tower = torch.nn.Linear(7, 3)
        self.model.norm.register_forward_hook(lambda _, __, out: out + self.model.adapter.weight.mean())


def test_the_best_candidate_is_left_with_what_it_lacks(tmp_path):
    path = tmp_path / "draft.yaml"
    result = synthesize_spec(
        find_reference(Adapted, ""), path, SpecLibrary([load_spec("llama")]), examples=5, seconds=2
    )
    text = path.read_text()
    assert not result.report.passed
    assert "# UNFINISHED" in text and "# unplaced tensors:\n#   model.adapter.weight\n" in text
    assert "model.tower.*" in load_spec(path).tree["weights"]["safetensors"]["skip"]
    assert specloom.from_config(tiny.config(), spec=path).num_parameters == tiny.reference().num_parameters()


def test_a_file_is_not_overwritten(tmp_path, refused):
    path = tmp_path / "mine.yaml"
    path.write_text("mine")
    assert "pass --force" in refused("new", "mistral", "-o", path)
    assert 'no model type "mistrall"' in refused("new", "mistrall", "-o", path, "--force")
    assert "cannot be written" in refused("new", "mistral", "-o", tmp_path / "absent" / "mine.yaml")
    assert path.read_text() == "mine"


def test_a_rule_on_the_layer_is_learned_from_the_config_class():
    rule = learn_rule(read_fields(stock_reference("qwen3_next"), None), "layer_types", "num_hidden_layers", {})
    assert rule == "linear_attention if ($layer + 1) % $full_attention_interval != 0 else full_attention"
