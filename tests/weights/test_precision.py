"""A plan rounds the roles that it names, and no others."""

import json

import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.model import loaded_of
from specloom.weights.quantize.precision import bytes_by_role
from support import plans, tiny

IDS = tiny.tokens(9)
MIXED = "experts=int4,head=nvfp4,embedding=bf16,default=int8"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    reference = tiny.saved(folder, "qwen3_next")
    plans.add_draft(folder)
    return folder, reference


def formats(model):
    sizes = bytes_by_role(loaded_of(model).stacks, model.dtype)
    return {role: "+".join(sorted(names)) for role, names in sizes.items() if set(names) != {"exact"}}


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ("int8", plans.everywhere("int8")),
        ("int4", plans.everywhere("int4", head="int6")),
        ("fp8", plans.everywhere("fp8")),
        ("nvfp4", plans.everywhere("nvfp4", head="fp8")),
        (MIXED, plans.everywhere("int8", experts="int4", head="nvfp4", embedding="bf16")),
        (
            " INT4 ,mixer = fp8,embedding=float16",
            plans.everywhere("int4", attention="fp8", embedding="fp16", head="int6"),
        ),
        ({"shared_experts": "int4", "gates": "int8"}, {"shared_experts": "int4", "gates": "int8"}),
        ("router=fp8,norms=fp32", {"router": "fp8"}),
    ],
)
def test_logits_are_transformers_on_the_same_rounded_weights(hybrid, backend, plan, expected):
    folder, reference = hybrid
    model = specloom.load(folder, device="cpu", backend=backend, quantize=plan)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(plans.rounded(reference, **expected), IDS))
    assert formats(model) == {role: name for role, name in expected.items() if role != "mlp"}


@pytest.mark.parametrize(
    ("plan", "table", "told"),
    [
        ("int4", "int6", False),
        ("embedding=int4,default=int8", "int4", False),
        ("embedding=int4,head=fp8,experts=int4,int8", "fp8", True),
    ],
)
def test_a_tied_table_has_one_format(tmp_path, caplog, plan, table, told):
    reference = tiny.saved(tmp_path, tie_word_embeddings=True)
    model = specloom.load(tmp_path, device="cpu", quantize=plan)
    expected = plans.everywhere(formats(model)["mlp"], embedding=table)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(plans.rounded(reference, **expected), IDS))
    assert ("finer of their formats, fp8" in caplog.text) == told
    assert ("names experts, but this model has none" in caplog.text) == told


def test_a_draft_follows_its_roles_unless_it_is_named(hybrid):
    assert formats(specloom.load(hybrid[0], quantize="experts=int4", speculate=1))["draft"] == "exact+int4"
    model = specloom.load(hybrid[0], quantize="draft=fp8,experts=int4", speculate=1)
    assert formats(model) == {"experts": "int4", "draft": "exact+fp8"}


def test_a_second_engine_keeps_the_plan_even_for_a_late_draft(hybrid):
    first = specloom.load(hybrid[0], device="cpu", quantize="int8")
    with pytest.raises(SpecloomError, match="cannot have another quantize"):
        specloom.load(first, quantize="int4")
    late = specloom.load(specloom.load(first, quantize="default=int8"), speculate=1)
    at_once = specloom.load(hybrid[0], device="cpu", quantize="int8", speculate=1)
    assert torch.equal(plans.held(late, 1), plans.held(at_once, 1)) and formats(late)["draft"] == "exact+int8"


def test_random_weights_follow_the_plan():
    plain, packed = (specloom.from_config(tiny.config(), "cpu", quantize=plan) for plan in (None, "int8"))
    assert 1e-4 < tiny.distance(tiny.logits(packed, IDS), tiny.logits(plain, IDS)) < 0.03


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ("int3", "no format 'int3'"),
        ("nvpf4", 'Did you mean "nvfp4"'),
        ("expert=int4", 'Did you mean "experts"'),
        ("experts", "experts needs a format"),
        ("experts=", "no format ''"),
        ("int8,", "no format ''"),
        ("head=int8=int4", "no role 'head=int8'"),
        ("int8,default=int4", "default is given both int8 and int4"),
        ("norms=int8", "norms are always"),
        ("", "must be a format or a plan"),
    ],
)
def test_a_bad_plan_is_refused(llama_folder, refused, plan, words):
    assert words in refused("generate", llama_folder, "Hi", "--quantize", plan)


@pytest.mark.parametrize("plan", [4, True, ["int4"], {}, {"head": None}])
def test_a_plan_of_another_type_is_refused(plan):
    with pytest.raises(SpecloomError, match="quantize"):
        specloom.from_config(tiny.config(), quantize=plan)


def test_a_weight_that_is_no_number_is_named(llama_folder):
    tiny.edit_tensors(llama_folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(SpecloomError, match=r"model.safetensors: model.layers.1.mlp.up_proj.weight holds NaN"):
        specloom.load(llama_folder, quantize="int4")


def test_check_plans_memory_at_the_quantised_size(llama_folder, cli):
    report = json.loads(cli("check", llama_folder / "config.json", "--quantize", "mlp=int4,head=int8", "--json").out)
    # 36 and 52 columns are both two blocks, each with a scale of 2 bytes.
    assert report["storage"]["mlp"] == {"int4": 2 * (52 + 52 + 36) * 2 * (16 + 2)}
    assert report["storage"]["head"] == {"int8": tiny.VOCABULARY * 2 * (32 + 2)}
    assert report["weight_bytes"] == sum(size for sizes in report["storage"].values() for size in sizes.values())
    assert "9.8 KiB int4" in cli("check", llama_folder, "--quantize", "mlp=int4").out


def test_parity_reports_the_divergence_that_transformers_shows(llama_folder, llama_reference, tmp_path, cli):
    text = "The quick brown fox jumps over the lazy dog. " * 6
    (tmp_path / "text").write_text(text)
    arguments = "check", llama_folder, "--parity", "--quantize", "mlp=int4", "--text", tmp_path / "text"
    windows, ours = torch.tensor(list(text.encode())).split(200), plans.rounded(llama_reference, mlp="int4")
    p, q = (torch.cat([tiny.logits(m, w.tolist()) for w in windows]).log_softmax(1) for m in (llama_reference, ours))
    divergence, agreement = (p.exp() * (p - q)).sum(1), float((p.argmax(1) == q.argmax(1)).float().mean())
    assert json.loads(cli(*arguments, "--json").out)["parity"] == {
        "tokens": 270,
        "kl_divergence": pytest.approx(float(divergence.mean()), rel=1e-3),
        "kl_divergence_max": pytest.approx(float(divergence.max()), rel=1e-3),
        "top1_agreement": pytest.approx(agreement),
    }
    outcome = cli(*arguments)
    assert outcome.status == 0 and f"top-1 agreement  {agreement:.1%}" in outcome.out
    assert "not proved" in outcome.out


def test_parity_needs_neither_a_text_nor_a_tokenizer(llama_folder, hybrid, cli):
    for folder, least in ((llama_folder, 4000), (hybrid[0], 500)):
        loss = json.loads(cli("check", folder, "--parity", "--quantize", "fp32", "--json").out)["parity"]
        assert loss["tokens"] > least and loss["kl_divergence"] < 1e-9 and loss["top1_agreement"] == 1


def test_a_text_that_cannot_serve_is_refused(llama_folder, hybrid, tmp_path, refused):
    flags = "--parity", "--quantize", "int8", "--text", tmp_path / "text"
    assert "cannot be read" in refused("check", llama_folder, *flags)
    (tmp_path / "text").touch()
    assert "the text is empty" in refused("check", llama_folder, *flags)
    assert "no tokenizer" in refused("check", hybrid[0], *flags)
    assert "--text is for" in refused("check", llama_folder, *flags[1:])
    assert "is a spec" in refused("check", "llama", "--quantize", "int8")
