"""model(input_ids), and the life of a model."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.model import engine_of
from support import tiny


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_padded_rows_equal_unpadded_passes(family, left, backend):
    reference = tiny.reference(family)
    model = specloom.load(reference, device="cpu", backend=backend, max_batch_tokens=13)
    rows = [tiny.tokens(length, length) for length in (19, 1, 7)]
    ids, mask = torch.full((3, 19), -100), torch.zeros(3, 19, dtype=torch.long)
    for index, row in enumerate(rows):
        span = slice(19 - len(row), 19) if left else slice(len(row))
        ids[index, span], mask[index, span] = torch.tensor(row), 1
    outputs = []
    for layer in reference.model.layers:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    ours = model(ids, mask, output_hidden_states=True, taps=[1, 0])
    for index, row in enumerate(rows):
        theirs = reference(torch.tensor([row]), output_hidden_states=True, use_cache=False)
        expected = (theirs.logits, *theirs.hidden_states, outputs[-1], outputs[-2])
        for found, wanted in zip((ours.logits, *ours.hidden_states, *ours.taps), expected, strict=True):
            tiny.assert_same(found[index, mask[index].bool()], wanted[0])
            assert not found[index, ~mask[index].bool()].any()


def test_results_outlive_later_calls_and_any_container_will_do(llama):
    first = llama([[1, 2, 3]], output_hidden_states=True)
    kept = first.logits.clone(), first.hidden_states[1].clone()
    llama([[4, 5, 6]], output_hidden_states=True)
    assert torch.equal(first.logits, kept[0]) and torch.equal(first.hidden_states[1], kept[1])
    for ids in (np.array([[1, 2, 3]]), torch.tensor([[1, 2, 3]], dtype=torch.uint8)):
        with torch.inference_mode():
            assert torch.equal(llama(ids).logits, kept[0])
    assert llama([[1]]).hidden_states is None and llama([[1]]).taps is None


@pytest.mark.parametrize(
    ("ids", "options", "words"),
    [
        ([[]], {}, "empty"),
        ([1, 2], {}, "batch, length"),
        ([[1, 2], [3]], {}, "one length"),
        ("text", {}, "whole numbers"),
        ([[1.0]], {}, "whole numbers"),
        ([[1j]], {}, "whole numbers"),
        ([[263]], {}, "263 is outside the vocabulary"),
        ([[-1]], {}, "-1 is outside the vocabulary"),
        ([[1] * 201], {}, "201 tokens, but the context is 200"),
        ([[1, 2]], {"attention_mask": [[1]]}, r"attention_mask is \[1, 1\]"),
        ([[1, 2, 3]], {"attention_mask": [[1, 0, 1]]}, "gap"),
        ([[1, 2]], {"attention_mask": [[0, 0]]}, "empty prompt"),
        ([[1, 2]], {"attention_mask": [[1, 2]]}, "only 0 and 1"),
        ([[1]], {"taps": [2]}, "from 0 to 1"),
    ],
)
def test_bad_calls(llama, ids, options, words):
    with pytest.raises(SpecloomError, match=words):
        llama(ids, **options)


def test_closing_frees_the_weights_without_the_collector(llama_folder, backend):
    gc.disable()
    try:
        with specloom.load(llama_folder, device="cpu", backend=backend) as model:
            model.generate([1, 2], 2)
            weights = engine_of(model).runner.decoder.weights
            held = [weakref.ref(matrix.layout) for matrix in weights.matrices]
            held += [weakref.ref(array.data) for array, _ in engine_of(model).runner.decoder.cache_layout.pages]
            del weights
        assert [reference() for reference in held] == [None] * len(held)
    finally:
        gc.enable()
    model.close()
    for call in (lambda: model([[1]]), lambda: model.generate([1]), lambda: model.stream([1])):
        with pytest.raises(SpecloomError, match="closed"):
            call()


def test_a_stream_outlives_close(llama_folder, llama):
    model = specloom.load(llama_folder, device="cpu")
    pieces = model.stream([1, 2], 5)
    model.close()
    assert [token for piece in pieces for token in piece.token_ids] == llama.generate([1, 2], 5).token_ids


def test_from_config_is_random_by_seed_alone():
    config = tiny.config("qwen3_next")
    first, again, other = (tiny.logits(specloom.from_config(config, "cpu", seed=s), [1, 2, 3]) for s in (0, 0, 1))
    assert torch.equal(first, again) and tiny.distance(other, first) > 0.1
    tiny.assert_same(tiny.logits(specloom.from_config(config, "cpu", backend="reference"), [1, 2, 3]), first)
    with pytest.raises(SpecloomError, match="meta device"):
        specloom.from_config(config).generate([1])


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "default dtype": lambda: default_dtype(torch.bfloat16),
    "default device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_torch_modes_change_nothing(tmp_path, backend, mode):
    reference = tiny.saved(tmp_path, "qwen3_next", rope_theta=100.0 + len(mode))

    def run(model):
        return model([[1, 2, 3]]).logits, model.generate([1, 2, 3], 9, 0.7, frequency_penalty=0.3, seed=1)

    with MODES[mode]():
        model = specloom.load(tmp_path, device="cpu", backend=backend)
        logits, done = run(model)
    tiny.assert_same(logits[0], tiny.logits(reference, [1, 2, 3]))
    later = run(model)
    assert torch.equal(later[0], logits) and later[1] == done


def test_a_multimodal_checkpoint_is_said_once_to_load_as_text(tmp_path, caplog):
    caplog.set_level("WARNING", "specloom.loading")
    tiny.saved(tmp_path, "qwen3_5_text")
    specloom.load(tmp_path)
    assert "multimodal" not in caplog.text
    tiny.write_json(tmp_path / "config.json", {"model_type": "qwen3_5", "text_config": tiny.config("qwen3_5_text")})
    specloom.load(specloom.load(tmp_path))
    assert caplog.text.count(f"{tmp_path} is multimodal: only its text model is loaded.") == 1
