"""Draft layers stored past the last layer are skipped, and nothing else is."""

import pytest
import torch
import transformers

import specloom
from support import tiny

IDS = tiny.tokens(9)
CONFIG = tiny.config(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=22, num_hidden_layers=2) | {
    "model_type": "glm4_moe"
}


@pytest.fixture(scope="module")
def reference():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG)).eval()
    model.set_experts_implementation("eager")
    return model.requires_grad_(False)


def load(reference, extra, **changes):
    tensors = reference.state_dict() | {name: torch.ones(3) for name in extra}
    return specloom.load(tensors, config=CONFIG | changes, device="cpu")


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "num_mtp_layers"])
def test_the_declared_draft_layers_are_skipped(reference, key):
    extra = ["model.layers.2.eh_proj.weight", "model.layers.3.mlp.experts.0.up_proj.weight"]
    tiny.assert_same(tiny.logits(load(reference, extra, **{key: 2}), IDS), tiny.logits(reference, IDS))


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (0, "model.layers.2.eh_proj.weight"),
        (None, "model.layers.2.eh_proj.weight"),
        (1, "model.layers.1.eh_proj.weight"),
        (1, "model.layers.3.eh_proj.weight"),
        (1, "model.layers.20.eh_proj.weight"),
        (1, "vision.layers.2.eh_proj.weight"),
    ],
)
def test_any_other_tensor_is_refused(reference, count, name):
    with pytest.raises(specloom.SpecloomError, match=f"no part of the model uses {name}"):
        load(reference, [name], num_nextn_predict_layers=count)
