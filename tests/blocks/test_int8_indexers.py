"""An int8 KV cache under each kind of indexer, far past its budget.

Rounding may flip a near-tie among the keys or the experts of a row, so the rows are judged by their median. The
indexer is in the last layer, where such a row spoils no other.
"""

import pytest

import specloom
from specloom.engine.model import engine_of, loaded_of
from specloom.kernels import ops
from specloom.parity.against.folders import case_of
from specloom.parity.against.variants import tiny_configs
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.trial import Trial
from support import compressed_model, tiny

SPARSE = {"num_hidden_layers": 1, "max_position_embeddings": 256, "vocab_size": tiny.VOCABULARY}
INDEXED = {"layer_types": ["indexed_attention"]}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
KINDS = {
    "keys": ("deepseek_v32", {"index_topk": 7}),
    "best of a block": ("minimax_m3_vl_text", INDEXED),
    "mean of a block": ("qwen4_text", HYBRID),
    "gated blocks": ("glm5_next", HYBRID),
}
IDS = tiny.tokens(70)


@pytest.fixture(scope="module", params=[*KINDS, "compressed"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    if request.param == "compressed":
        compressed_model.saved(folder)
        return folder
    model_type, keys = KINDS[request.param]
    space = Fuzzer.of(model_type).space
    config = next(tiny_configs(space, {"always": SPARSE | keys})).config({})
    Trial(space.reference, case_of(config, 0), folder)
    return folder


def median_error(ours, theirs):
    """Of the later half of the rows."""
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1))[len(ours) // 2 :].median())


def logits(folder, backend, **options):
    with specloom.load(folder, "float32", "cpu", backend, **options) as model:
        found = tiny.logits(model, IDS)
        assert max(loaded_of(model).stacks[0].cache_layout.budgets) < len(IDS) // 2
        assert any(isinstance(op, ops.ScorePages) for op in engine_of(model).runner.latest_ops())
    return found


def test_rounded_keys_are_chosen_much_as_exact_ones(folder):
    error = median_error(logits(folder, "reference", kv_dtype="int8"), logits(folder, "reference"))
    assert 1e-4 < error < 0.05


def test_the_kernels_round_as_the_reference_does_in_steps_of_any_size(folder):
    expected = logits(folder, "reference", kv_dtype="int8")
    for tokens in (1, 19):
        assert median_error(logits(folder, "auto", kv_dtype="int8", max_batch_tokens=tokens), expected) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_only_a_bfloat16_model_lets_attention_multiply_in_bfloat16(folder, dtype):
    with specloom.load(folder, dtype, "cpu", kv_dtype="int8") as model:
        tiny.logits(model, IDS)
        allowed = {op.bfloat16_model for op in engine_of(model).runner.latest_ops() if isinstance(op, ops.Attend)}
    assert allowed == {dtype == "bfloat16"}


def test_scales_follow_their_pages_through_the_prefix_cache_and_rejected_drafts(folder):
    prompt = IDS[:20] * 2 + IDS[:5]  # it repeats, so that drafts are proposed
    options = {"max_new_tokens": 8, "temperature": 0, "logprobs": 1}
    with specloom.load(folder, "float32", "cpu", kv_dtype="int8", prefix_cache=False) as model:
        cold = model.generate(prompt, **options)
    with specloom.load(folder, "float32", "cpu", kv_dtype="int8", speculate=3) as model:
        model.generate(prompt[:35] + IDS[40:50], **options)
        model.generate(prompt, **options)
        warm = model.generate(prompt, **options)
    assert warm.cached_tokens >= 32
    assert warm.token_ids == cold.token_ids
    assert [each.logprob for each in warm.logprobs] == pytest.approx([each.logprob for each in cold.logprobs], abs=0.01)
