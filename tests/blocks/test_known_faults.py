"""Faults of configs, rotary, routing, windows and state that other engines have shipped."""

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import specloom
from specloom.blocks.attention.rope_scaling import RopeSettings, regimes
from specloom.blocks.stack.decoder import Tap
from specloom.engine.jobs import ForwardJob
from specloom.engine.model import engine_of
from specloom.kernels import ops
from specloom.kernels.batch import Span
from support import tiny
from support.specs import relative

SLIDING = {"use_sliding_window": True, "sliding_window": 4}


def read(model, ids, cuts=(), taps=()):
    job = ForwardJob(ids, frozenset(taps), cuts)
    engine_of(model).run([job])
    return job


def checked(folder, backend, length, family="llama", **changes):
    """Our logits, which must be transformers' both in one pass and token by token."""
    ids, reference = tiny.tokens(length), tiny.saved(folder, family, **changes)
    model, expected = specloom.load(folder, device="cpu", backend=backend), tiny.logits(reference, ids)
    tiny.assert_same(read(model, ids, range(length)).logits, expected)
    tiny.assert_same(found := read(model, ids).logits, expected)
    return found


def test_a_stated_head_width_is_not_derived(tmp_path, backend):
    checked(tmp_path, backend, 9, "qwen3", hidden_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=16)


def test_the_rotary_base_is_found_at_the_top_or_nested(tmp_path, backend):
    top = checked(tmp_path, backend, 64, rope_theta=1e6)
    nested = checked(tmp_path, backend, 64, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert torch.equal(top, nested)
    assert tiny.distance(checked(tmp_path, backend, 64), top) > 0.01


def frequencies(settings, width, context):
    config = transformers.LlamaConfig(head_dim=width, max_position_embeddings=context, rope_parameters=dict(settings))
    expected, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, "cpu")
    found = regimes(RopeSettings(**settings), width, context)[0]
    torch.testing.assert_close(found.values.float(), expected, rtol=1e-6, atol=0)
    assert found.scale == pytest.approx(scale)
    return found.values.float()


def test_yarn_rounds_its_range_unless_told_not_to():
    yarn = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 4096}
    absent, on, off = (frequencies(yarn | key, 64, 131072) for key in ({}, {"truncate": True}, {"truncate": False}))
    assert torch.equal(absent, on) and not torch.allclose(on, off)


def test_llama3_scales_all_three_bands(tmp_path, backend):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ratios = (10000 ** -(torch.arange(8) / 8) / frequencies(scaling | {"rope_theta": 1e4}, 16, 200)).tolist()
    assert ratios[0] == pytest.approx(1) and 1.1 < ratios[1] < 7.9 and ratios[-1] == pytest.approx(8)
    checked(tmp_path, backend, 128, rope_scaling=scaling)


def test_linear_scaling_under_its_oldest_keys(tmp_path, backend):
    checked(tmp_path, backend, 20, rope_scaling={"type": "linear", "factor": 3.0})


def test_sections_on_text_are_plain_partial_rotary(tmp_path, backend):
    plain = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    sections = plain | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    results = [
        checked(tmp_path, backend, 12, "qwen3_5_text", head_dim=32, rope_parameters=r) for r in (plain, sections)
    ]
    assert torch.equal(*results)


def routed(backend, spec=None, **changes):
    """The weights of the experts, and the block's output, for a token that the router scores 2, 1, 0, -1."""
    reference = tiny.reference("qwen3_moe", num_hidden_layers=1, num_experts=4, **changes)
    layer, inputs = reference.model.layers[0], []
    layer.mlp.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0].flatten()))
    tiny.logits(reference, [5])
    layer.mlp.gate.weight.copy_(torch.tensor([2.0, 1, 0, -1]).outer(inputs[0]) / inputs[0].square().sum())
    model = specloom.load(reference, device="cpu", backend=backend, spec=spec)
    output = read(model, [5], taps=[Tap(0, "ffn")]).tapped[Tap(0, "ffn")]
    runner = engine_of(model).runner
    runner.run([Span([5], 0, 1, {None: [0]})])
    listed = runner.latest_ops()
    listed = listed[: 1 + [type(op) for op in listed].index(ops.Route)]  # later ones reuse its buffers
    runner.backend.lower(listed)()
    (route,) = (op for op in listed if isinstance(op, ops.Route))
    return dict(zip(route.ids[0].tolist(), route.weights[0].tolist(), strict=True)), output


@pytest.mark.parametrize(("renormalize", "weights"), [(False, {0: 0.644, 1: 0.237}), (True, {0: 0.731, 1: 0.269})])
def test_experts_are_weighted_by_probabilities_and_then_scaled(tmp_path, backend, renormalize, weights):
    found, output = routed(backend, norm_topk_prob=renormalize)
    assert found == pytest.approx(weights, abs=1e-3)
    spec = tmp_path / "scaled.yaml"
    spec.write_text(
        "spec_version: 1\nmodel_type: scaled\nextends: qwen3_moe\nlayer: {ffn: {cases: {true: {router: {scale: 2.5}}}}}"
    )
    tiny.assert_same(routed(backend, spec, norm_topk_prob=renormalize)[1], 2.5 * output)


@pytest.mark.parametrize("length", [12, 50], ids=["within a page", "past released pages"])
def test_alternating_windows_with_yarn_under_the_old_key(tmp_path, backend, length):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}
    kinds = ["sliding_attention", "full_attention"]
    checked(tmp_path, backend, length, "qwen3", **SLIDING, layer_types=kinds, rope_scaling=yarn)


@pytest.mark.parametrize("cuts", [(), range(6)], ids=["prefill", "decode"])
def test_a_window_counts_the_token_itself(backend, cuts):
    config = tiny.config("qwen3", num_hidden_layers=1, max_window_layers=0, **SLIDING)
    model = specloom.from_config(config, "cpu", backend=backend)
    first, second = (read(model, [token, 2, 3, 4, 5, 6], cuts).logits for token in (0, 1))
    assert [tiny.distance(a, b) > 1e-5 for a, b in zip(first, second, strict=True)] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("cuts", [(5,), (1, 3)])
def test_recurrent_layers_continue_from_their_state(backend, cuts):
    reference, ids = tiny.reference("qwen3_5_text"), tiny.tokens(8)
    model = specloom.load(reference, device="cpu", backend=backend)
    tiny.assert_same(read(model, ids, cuts).logits, tiny.logits(reference, ids))


def final_state(model):
    return [array.data[0].clone() for array in engine_of(model).runner.decoder.cache_layout.slots]


@pytest.mark.parametrize("length", [63, 64, 65, 129])
def test_the_prefill_window_changes_neither_logits_nor_state(backend, length):
    reference, ids = tiny.reference("qwen3_5_text"), tiny.tokens(length)
    models = [specloom.load(reference, device="cpu", backend=backend, max_batch_tokens=n) for n in (64, 512)]
    for model in models:
        tiny.assert_same(read(model, ids).logits, tiny.logits(reference, ids))
    for windowed, whole in zip(*map(final_state, models), strict=True):
        tiny.assert_same(windowed, whole)


def test_a_tail_of_one_token_beside_a_longer_prompt_leaves_the_right_state(backend):
    model = specloom.from_config(tiny.config("qwen3_5_text"), "cpu", backend=backend, max_batch_tokens=4)
    read(model, tiny.tokens(5))
    alone = final_state(model)
    engine_of(model).run([ForwardJob(tiny.tokens(5)), ForwardJob(tiny.tokens(3, 1))])
    for shared, expected in zip(final_state(model), alone, strict=True):
        tiny.assert_same(shared, expected)


def test_state_stays_float32_and_error_does_not_grow(backend):
    reference, ids = tiny.reference("qwen3_5_text", max_position_embeddings=512), tiny.tokens(512)
    reference.model.layers[0].linear_attn.A_log.fill_(-8)  # a decay near 1
    for parameter in reference.parameters():
        parameter.copy_(parameter.bfloat16())
    model = specloom.load(reference, "bfloat16", "cpu", backend)
    error = (read(model, ids, range(512)).logits - tiny.logits(reference, ids)).square().mean(1)
    assert {state.dtype for state in final_state(model)} == {torch.float32}
    assert error[-128:].mean().sqrt() <= 1.5 * error[:128].mean().sqrt()


@pytest.mark.parametrize(("family", "path"), [("llama", "@"), ("qwen3_moe", "{cases: {true: @}}")])
def test_an_activation_that_cannot_be_is_refused_before_it_runs(tmp_path, family, path):
    spec = relative(tmp_path, family, "layer:\n  ffn: " + path.replace("@", "{activation: {function: gelu, slope: 2}}"))
    with pytest.raises(specloom.SpecloomError, match=r"mine.yaml:5.*gelu takes no slope"):
        specloom.from_config(tiny.config(family), spec=spec)
