"""Drawing tokens on every backend, held to the reference's weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.cpu import instruction_sets
from specloom.kernels.reference.sampling import scores_of, weights_of
from support.kernels import each_isa, eager_backend, sizes, thread_count

SLACK = 2e-5  # of the whole weight, for float32 sums

draws = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.0, 1e-30, 0.3, 1.0, 1e30]),
        "top_k": st.sampled_from([0, 0, 1, 7, 300, 10**6]),
        "top_p": st.sampled_from([1.0, 1.0, 0.0, 0.437, 0.951]),
        "min_p": st.sampled_from([0.0, 0.0, 0.07, 1.0]),
        "uniform": st.sampled_from([0.0, 1 - 2**-24]) | st.integers(1, 999).map(lambda n: n / 1000),
        "adjusted": st.sampled_from([0, 1, 90]),
        "masked": st.booleans(),
    }
)


def operation(seed, width, listed, spread, dtype=torch.float32, device="cpu"):
    """Every other row is rounded coarsely, so that many of its logits tie."""
    torch.manual_seed(seed)
    logits = spread * torch.randn(len(listed) + 1, width + 3)
    logits[::2] = logits[::2].round()
    logits[:, width:] = torch.nan
    adjusted = [torch.randperm(width)[: draw["adjusted"]] for draw in listed]
    counts = torch.tensor([0, *map(len, adjusted)])
    masks = torch.randint(-(2**31), 2**31, (len(listed), -(-width // 32)))
    masks[:, 0] |= 1
    indices = {
        "logit_rows": torch.randint(len(logits), (len(listed),)),
        "top_k": torch.tensor([draw["top_k"] for draw in listed]),
        "starts": counts.cumsum(0),
        "adjusted": torch.cat(adjusted),
        "mask_of": torch.tensor([index if draw["masked"] else NONE for index, draw in enumerate(listed)]),
        "masks": masks,
        "out": torch.full((len(listed),), -7),
    }
    names = ("temperature", "top_p", "min_p", "uniform")
    return ops.DrawTokens(
        logits=logits.to(device, dtype)[:, :width],
        settings=torch.tensor([[draw[name] for name in names] for draw in listed], device=device),
        adjustments=(torch.rand(int(counts.sum()), 3) * 2 + 0.5).to(device),
        **{name: values.to(device, torch.int32) for name, values in indices.items()},
    )


def assert_drawn_rightly(op):
    for draw, token in enumerate(op.out.tolist()):
        scores = scores_of(op, draw)
        temperature, top_p, min_p, uniform = op.settings[draw].tolist()
        if not temperature:
            assert token == scores.argmax()
            continue
        weights = weights_of(scores, temperature, int(op.top_k[draw]), top_p, min_p)
        shares = weights / weights.sum()
        assert token >= 0 and shares[token] > 0
        assert shares[:token].sum() - SLACK <= uniform <= shares[: token + 1].sum() + SLACK


def backend_named(name):
    if name != "triton":
        return eager_backend(name), "cpu"
    pytest.importorskip("triton")
    from specloom.kernels.triton import TritonBackend

    return TritonBackend(), "cuda" if torch.cuda.is_available() else "cpu"


@each_isa
@given(st.integers(0, 999), sizes(5000), st.lists(draws, min_size=1, max_size=8), st.sampled_from([0.01, 1.0, 20.0]))
def test_native_draws_follow_the_weights(isa, seed, width, listed, spread):
    op = operation(seed, width, listed, spread)
    with thread_count(3):
        eager_backend(isa).lower([op])()
    assert_drawn_rightly(op)


@settings(max_examples=settings().max_examples // 3)
@given(
    st.integers(0, 999),
    st.sampled_from([1, 50, 4099]),
    st.lists(draws, min_size=3, max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_triton_draws_follow_the_weights(seed, width, listed, dtype):
    backend, device = backend_named("triton")
    backend.checks = True
    op = operation(seed, width, listed, 3.0, dtype, device)
    backend.lower([op])()
    assert_drawn_rightly(op)


@pytest.mark.parametrize("name", [*instruction_sets(), "triton"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_give_no_token(name, temperature):
    backend, device = backend_named(name)
    plain = {"temperature": temperature, "top_k": 2, "top_p": 0.9, "min_p": 0, "uniform": 0.5, "adjusted": 0}
    op = operation(0, 37, [plain | {"masked": False}] * 4, 1.0, device=device)
    op.logit_rows.copy_(torch.arange(4))
    op.logits[0, 36] = torch.nan
    op.logits[1, 5] = torch.inf
    op.logits[2:] = -torch.inf
    op.logits[3, 20] = -1e30
    backend.lower([op])()
    assert op.out.tolist() == [NONE, NONE, NONE, 20]


@each_isa
@pytest.mark.parametrize(("field", "value"), [("logit_rows", 2), ("adjusted", 40), ("mask_of", 1), ("starts", 5)])
def test_a_bad_index_is_refused(isa, field, value):
    draw = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "uniform": 0.5, "adjusted": 1, "masked": True}
    op = operation(0, 40, [draw], 1.0)
    getattr(op, field)[0] = value
    with pytest.raises(IndexError, match=f"{value} is outside"):
        eager_backend(isa).lower([op])()
