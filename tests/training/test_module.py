"""What people do with a transformers model."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import specloom
from specloom.experimental import Block
from specloom.training.autograd.frame import whole
from support import tiny

HYBRID = "qwen3_5_moe_text"
IDS = torch.tensor([tiny.tokens(70), tiny.tokens(70, 1)])


def gradients(model, **inputs):
    model.zero_grad()
    model(**{"input_ids": IDS, "labels": IDS, **inputs}).loss.backward()
    return {name: own.grad for name, own in model.named_parameters() if own.requires_grad}


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert tiny.distance(ours[name], theirs[name]) < 1e-3, name


@pytest.fixture(scope="module")
def theirs():
    return tiny.reference(HYBRID, output_router_logits=True, router_aux_loss_coef=0.5).requires_grad_()


@pytest.fixture
def ours(theirs):
    return specloom.module(theirs)


def test_it_has_the_names_and_leaves_of_transformers(ours, theirs):
    assert isinstance(ours, transformers.PreTrainedModel) and not ours.training
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    for kind in (nn.Linear, nn.Embedding):
        names = [{name for name, own in model.named_modules() if type(own) is kind} for model in (ours, theirs)]
        assert names[0] == names[1]
    assert_same_gradients(gradients(ours), gradients(theirs))


def test_hidden_states_and_the_balancing_loss(ours, theirs):
    mine, expected = (model(IDS, output_hidden_states=True, logits_to_keep=3) for model in (ours, theirs))
    for name in ("logits", "aux_loss"):
        tiny.assert_same(mine[name], expected[name])
    for name in ("hidden_states", "router_logits"):
        for own, other in zip(mine[name], expected[name], strict=True):
            tiny.assert_same(own, other)
    found = (torch.autograd.grad(out.logits.sum(), out.hidden_states[1])[0] for out in (mine, expected))
    tiny.assert_same(*found)
    tiny.assert_same(ours.model(IDS).last_hidden_state, expected.hidden_states[-1])
    tiny.assert_same(ours(inputs_embeds=ours.get_input_embeddings()(IDS)).logits[:, -3:], expected.logits)


def test_padded_and_packed_sequences_are_as_they_are_alone(ours):
    short, long = (ours(IDS[:1, :length]).logits[0] for length in (9, 70))
    mask = torch.tensor([[0] * 61 + [1] * 9, [1] * 9 + [0] * 61, [1] * 70])
    padded = ours(torch.stack([IDS[0].roll(61), IDS[0], IDS[0]]), attention_mask=mask).logits
    tiny.assert_same(padded[mask.bool()], torch.cat([short, short, long]))
    positions = torch.tensor([[*range(9), *range(70)]])
    tiny.assert_same(ours(IDS[0, positions], position_ids=positions).logits[0], torch.cat([short, long]))


@pytest.mark.parametrize(
    "path",
    ["layers.0", "layers.0.linear_attn", "layers.0.mlp", "layers.1.self_attn.q_proj", "layers.1.input_layernorm"],
)
def test_a_hook_sees_and_changes_what_it_does_in_transformers(ours, theirs, path):
    seen = []

    def doubled(module, inputs, out):
        seen.append(out)
        return 2 * out

    results = []
    for model in (ours, theirs):
        with model.model.get_submodule(path).register_forward_hook(doubled):
            results.append(model(IDS).logits)
    tiny.assert_same(*seen)
    tiny.assert_same(*results)


@pytest.mark.parametrize("path", ["model.norm", "model.layers.0.mlp", "model.layers.0.linear_attn", "lm_head"])
def test_a_part_can_be_called_alone(ours, theirs, path):
    x = torch.randn(2, 5, 36)
    tiny.assert_same(ours.get_submodule(path)(x), theirs.get_submodule(path)(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_keeps_less_and_changes_nothing(ours, reentrant):
    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            ours(IDS)
        return sum(sizes)

    expected = gradients(ours.train())
    before = kept()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert kept() < before / 5
    assert_same_gradients(gradients(ours), expected)


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_sixteen_bits(how):
    model = specloom.module(tiny.config(HYBRID, num_experts_per_tok=5))
    exact = torch.cat([own.flatten() for own in gradients(model).values()])
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        out = (model if how == "autocast" else model.to(torch.bfloat16))(IDS, labels=IDS)
    model.zero_grad()
    out.loss.backward()
    rounded = torch.cat([own.grad.flatten() for own in model.parameters()])
    assert out.logits.dtype == torch.bfloat16 and 0 < (rounded - exact).norm() < 0.05 * exact.norm()


def test_an_adapter_trains_as_it_does_on_transformers(ours, theirs):
    options = {"target_modules": "all-linear", "modules_to_save": ["norm"], "init_lora_weights": False}
    options["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    models = [peft.get_peft_model(model, peft.LoraConfig(**options)) for model in (ours, copy.deepcopy(theirs))]
    models[0].load_state_dict(models[1].state_dict())
    assert_same_gradients(*map(gradients, models))


def test_copies_and_generation(ours, theirs):
    expected = tiny.greedy(theirs, IDS[0, :5].tolist(), 3)
    for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert model.generate(IDS[:1, :5], max_new_tokens=3, do_sample=False)[0, 5:].tolist() == expected
    assert specloom.load(ours).generate(IDS[0, :5].tolist(), 3, 0).token_ids == expected


def test_fresh_weights_follow_the_seed():
    first, again, other = (specloom.module(tiny.config(HYBRID), seed=seed) for seed in (1, 1, 2))
    assert first.training and torch.equal(first(IDS).logits, again(IDS).logits)
    assert not torch.equal(first.lm_head.weight, other.lm_head.weight)
    assert first(IDS, labels=IDS).loss.item() == pytest.approx(torch.tensor(tiny.VOCABULARY).log().item(), abs=0.05)


def test_a_block_of_the_users_trains_with_its_reference_alone(tmp_path, monkeypatch):
    def average(state, x, decay):
        outputs = []
        for row in x:
            state = row.lerp(state, decay.sigmoid())
            outputs.append(state)
        return torch.stack(outputs), state

    class Average(Block):
        def __init__(self, options, builder):
            self.decay = builder.vector("decay", builder.hidden)
            self.state = builder.slot(builder.hidden.size)

        def forward(self, tracer, x):
            return tracer.recur("average", average, self.state, x, weights=[self.decay.data])

    monkeypatch.setattr("specloom.blocks.catalog.registered", {})
    specloom.register(Average)
    spec = "{spec_version: 1, model_type: mine, norm: {block: rms_norm, eps: 1e-6}, layer: {mix: {block: average}},\n"
    spec += "final_norm: false, weights: {safetensors: {embedding: table, head: head, "
    spec += "layer: {mix: {decay: 'l{layer}.d'}}}}}"
    (tmp_path / "mine.yaml").write_text(spec)
    model = specloom.module({"vocab_size": 263, "hidden_size": 6, "num_hidden_layers": 1}, tmp_path / "mine.yaml")
    found = gradients(model)
    model.zero_grad()
    x = model.table(IDS.T)
    logits = model.head(x + average(torch.zeros(2, 6), x, model.l0.d.weight)[0])
    nn.functional.cross_entropy(logits[:-1].flatten(0, 1), IDS.T[1:].flatten()).backward()
    assert_same_gradients(found, {name: own.grad for name, own in model.named_parameters()})


def test_noise_that_is_not_implemented_is_refused_in_training():
    model = specloom.module(tiny.config(layerdrop=0.1))
    with pytest.raises(specloom.SpecloomError, match=r"layerdrop = 0\.1"):
        model(IDS)
    assert model.eval()(IDS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"input_ids": IDS + 300}, "the vocabulary has 263 tokens"),
        ({"input_ids": IDS.repeat(1, 3)}, "the config allows 200"),
        ({"attention_mask": IDS % 2}, "has a gap"),
        ({"position_ids": IDS}, "count from 0"),
        ({"labels": IDS + 300}, "labels must be tokens"),
        ({"labels": IDS[:1]}, r"labels is \[1, 70\]"),
        ({"pixel_values": IDS}, "takes no pixel_values"),
    ],
)
def test_bad_inputs(ours, inputs, words):
    with pytest.raises(specloom.SpecloomError, match=words):
        ours(**{"input_ids": IDS, **inputs})


VIEWS = [
    lambda x: x[:, 3:9],
    lambda x: x.unflatten(1, (4, 6))[..., 2:5],
    lambda x: x[:, 5:23].unflatten(1, (3, 6))[..., 4:],
    lambda x: x.view(-1, 8)[:, 4:],
    lambda x: x[1:3],
    lambda x: x.T[::5],
    lambda x: x.view(5, 2, 3, 4)[:, :, :2, :2],
]


@pytest.mark.parametrize("first", VIEWS)
def test_a_buffer_behaves_as_memory_does(first):
    traced = torch.empty(5, 24, device="meta")
    for second in VIEWS:
        memory = torch.randn(5, 24)
        buffer = whole(memory.clone(), 5)
        for view in (first, second):
            values = torch.randn(view(memory).shape)
            view(memory).copy_(values)
            buffer = buffer.write(view(traced), values)
        for view in (*VIEWS, lambda x: x[:, None].expand(-1, 2, -1)):
            values, buffer = buffer.read(view(traced))
            assert torch.equal(values, view(memory))
