"""Two and four ranks against one."""

import json

import pytest
from safetensors.torch import load_file, save_file

import specloom
from specloom.blocks.ffn.mlp import Mlp
from specloom.cli.main import main
from specloom.engine.model import engine_of, loaded_of
from specloom.engine.parallel.followers import keeping_followers
from specloom.weights import transfer
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from support import gguf_files, quantized, tiny

IDS = tiny.tokens(21)
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}  # on four ranks, each key head is on two
SMALL = {"device": "cpu", "memory": "64MiB"}


@pytest.fixture(scope="module", autouse=True)
def followers():
    with keeping_followers():
        yield


def assert_as_one_rank(source, ranks, make=specloom.load, **options):
    one, split = (make(source, tensor_parallel=count, **SMALL | options) for count in (1, ranks))
    ours, theirs = (model([IDS], output_hidden_states=True) for model in (split, one))
    for pair in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
        tiny.assert_same(*pair)
    assert split.generate(IDS, 3, ignore_eos=True).token_ids == one.generate(IDS, 3, ignore_eos=True).token_ids
    assert split.num_parameters == one.num_parameters
    assert held(split) < 0.75 * held(one)
    return split


def held(model):
    return loaded_of(model).stacks[0].weights.nbytes(model.dtype)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_size": 40, "intermediate_size": 53}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3_moe", {}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {}),
    ],
)
def test_logits(tmp_path, family, changes, ranks):
    reference = tiny.saved(tmp_path, family, **HEADS | changes)
    split = assert_as_one_rank(tmp_path, ranks, backend="reference" if ranks == 4 else "auto")
    tiny.assert_same(tiny.logits(split, IDS), tiny.logits(reference, IDS))


@pytest.mark.parametrize(
    ("form", "family", "ranks"),
    [
        *((form, "llama", ranks) for form in ("fp8 blocks", "modelopt nvfp4") for ranks in (2, 4)),
        ("fp8 blocks", "qwen3_next", 2),
        ("modelopt nvfp4", "qwen3_next", 4),
        ("awq", "llama", 2),
    ],
)
def test_packed_weights_stay_packed(tmp_path, form, family, ranks):
    sizes = HEADS | {"head_dim": 32, "intermediate_size": 256}
    if family != "llama":
        sizes |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 64}
        sizes |= {"linear_num_key_heads": 2, "num_experts": 5}
    quantized.saved(tmp_path, quantized.FORMATS[form][0], family, **sizes)
    split = assert_as_one_rank(tmp_path, ranks, dtype="float32")
    assert quantized.schemes(split)["out"] >= {quantized.FORMATS[form][1]}
    assert all(None not in quantized.schemes(split)[role] for role in ("q", "out", "up", "down"))


def test_reordered_columns_are_decoded(tmp_path, caplog):
    reference = quantized.saved(tmp_path, quantized.FORMATS["gptq g_idx"][0], **HEADS)
    split = specloom.load(tmp_path, "float32", tensor_parallel=2, **SMALL)
    tiny.assert_same(tiny.logits(split, IDS), tiny.logits(reference, IDS))
    assert "cannot stay packed" in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_gguf_and_its_permutations(tmp_path, family):
    reference = gguf_files.reference(family, **HEADS | {"hidden_size": 40})
    assert_as_one_rank(gguf_files.saved(tmp_path / "m.gguf", reference), 2)


def test_rounding_at_load_and_converted_checkpoints(tmp_path):
    tiny.saved(tmp_path / "plain", "qwen3_moe", **HEADS)
    assert_as_one_rank(tmp_path / "plain", 2, quantize="nvfp4", dtype="float32")
    with pytest.raises(SystemExit) as ended:
        main(["convert", str(tmp_path / "plain"), str(tmp_path / "int4"), "--quantize", "int4"])
    assert not ended.value.code
    assert_as_one_rank(tmp_path / "int4", 2, dtype="float32")


def test_random_weights_with_overrides_and_a_spec_of_the_users_own(tmp_path):
    (spec := tmp_path / "own.yaml").write_text("spec_version: 1\nmodel_type: own\nextends: qwen3\nhead: {scale: 0.3}\n")
    options = {"spec": spec, "seed": 5, "config_overrides": {"num_hidden_layers": 3}}
    assert_as_one_rank(tiny.config("qwen3", **HEADS), 2, specloom.from_config, **options)


def test_a_rank_reads_only_its_slices(tmp_path, monkeypatch):
    tiny.saved(tmp_path, "qwen3_next", **HEADS | {"num_experts": 6})
    counts, read = [], SafetensorsFiles.read
    monkeypatch.setattr(transfer, "STRIDED", 1)
    monkeypatch.setattr(SafetensorsFiles, "read", lambda *asked: counts.append(asked[-1]) or read(*asked))
    split = specloom.load(tmp_path, tensor_parallel=2, **SMALL)
    assert 4 * sum(counts) == held(split)
    tiny.assert_same(tiny.logits(split, IDS), tiny.logits(specloom.load(tmp_path, **SMALL), IDS))


def test_prefixes_speculation_and_a_second_engine(tmp_path):
    main_stack = tiny.saved(tmp_path, "qwen3_5_text", **HEADS)
    draft = {name: weight.contiguous() for name, weight in gguf_files.draft_head(main_stack)[0].items()}
    save_file(load_file(tmp_path / "model.safetensors") | draft, tmp_path / "model.safetensors")
    one = specloom.load(tmp_path, speculate=2, **SMALL)
    split = specloom.load(specloom.load(tmp_path, tensor_parallel=2, **SMALL), speculate=2, memory="64MiB")
    tiny.assert_same(gguf_files.first_draft(split, IDS), gguf_files.first_draft(one, IDS))
    prompts = [tiny.tokens(40), tiny.tokens(40) + [7] * 5, tiny.tokens(19, seed=1)]
    for _ in range(2):
        ours, theirs = (model.generate_batch(prompts, 6, ignore_eos=True, logprobs=0) for model in (split, one))
        for a, b in zip(ours, theirs, strict=True):
            assert (a.token_ids, a.cached_tokens) == (b.token_ids, b.cached_tokens)
            assert [x.logprob for x in a.logprobs] == pytest.approx([x.logprob for x in b.logprobs], abs=1e-4)
    assert ours[1].cached_tokens and engine_of(split).stepper.counts.guessed


def test_a_page_that_is_copied_is_copied_on_every_rank(tmp_path):
    tiny.saved(tmp_path, "qwen3", **HEADS)
    split, cold = specloom.load(tmp_path, tensor_parallel=2, **SMALL), specloom.load(tmp_path, **SMALL)
    turn = [*IDS, *split.generate(IDS, 2, ignore_eos=True).token_ids, 1, 2]
    ours, theirs = (model.generate(turn, 3, ignore_eos=True, logprobs=0) for model in (split, cold))
    assert ours.cached_tokens % 16
    assert [x.logprob for x in ours.logprobs] == pytest.approx([x.logprob for x in theirs.logprobs], abs=1e-4)


def test_the_fuzzer_splits_its_examples():
    report = specloom.fuzz("qwen3", examples=2, tensor_parallel=2)
    assert report.passed and report.compared >= 2, report


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr("specloom.engine.parallel.leader.followers_for", lambda *_: pytest.fail("ranks were started"))


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, {"tensor_parallel": 4}, r"heads .* is 6.*num_attention_heads = 6.*would work: 1, 3, 6\."),
        ({}, {"tensor_parallel": 2}, r"num_key_value_heads = 3.*would work: 1, 3, 6\."),
        ({}, {"tensor_parallel": 6, "quantize": "attention=int4,mlp=int8"}, r"quantisation group.*would work: 1\."),
        ({}, {"tensor_parallel": 0}, "whole number from 1"),
        ({}, {"tensor_parallel": True}, "whole number from 1"),
        ({}, {"tensor_parallel": 3, "expert_cache": 2}, "expert_cache cannot be used"),
    ],
)
def test_refusals_come_before_any_process(tmp_path, no_processes, changes, options, words):
    tiny.saved(tmp_path, **changes)
    with pytest.raises(specloom.SpecloomError, match=words):
        specloom.load(tmp_path, **options)


def test_what_cannot_be_split_is_refused_by_name(no_processes, monkeypatch):
    with pytest.raises(specloom.SpecloomError, match="save_pretrained"):
        specloom.load(tiny.reference(), tensor_parallel=3)
    with pytest.raises(specloom.SpecloomError, match="another tensor_parallel"):
        specloom.load(specloom.from_config(tiny.config(), "cpu"), tensor_parallel=3)
    monkeypatch.setattr(Mlp, "declares_split", False)
    with pytest.raises(specloom.SpecloomError, match='"gated_mlp" does not declare'):
        specloom.from_config(tiny.config(), "cpu", tensor_parallel=3)


def test_check_plans_each_rank(tmp_path, no_processes, capsys):
    tiny.write_json(tmp_path / "config.json", tiny.config("qwen3_5_moe_text", **HEADS | {"num_experts": 6}))
    reports = []
    for ranks in ("1", "2"):
        with pytest.raises(SystemExit):
            main(["check", str(tmp_path), "--device", "cpu", "--tensor-parallel", ranks, "--json"])
        reports.append(json.loads(capsys.readouterr().out))
    one, two = reports
    assert two["parameters"] == one["parameters"] and 0.5 < two["weight_bytes"] / one["weight_bytes"] < 0.55
    assert all(2 * two[key] == one[key] for key in ("bytes_per_token", "bytes_per_sequence"))
