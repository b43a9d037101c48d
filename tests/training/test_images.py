"""A module takes images through its checkpoint's frozen tower."""

import copy
import pickle

import pytest
import torch
import transformers

import specloom
from support import vision


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_loss_and_the_text_models_gradients_are_those_of_transformers(tmp_path, model_type):
    theirs = vision.saved(tmp_path, model_type)
    chat = [vision.user("A", vision.picture(0, 16, 16), "b?")]
    inputs = vision.processed(specloom.load(tmp_path, device="cpu", memory="200MiB"), chat)
    ours = copy.deepcopy(specloom.module(tmp_path))
    ours.gradient_checkpointing_enable()
    losses = [model(**inputs, labels=inputs["input_ids"]).loss for model in (ours.train(), theirs)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    expected = dict(theirs.named_parameters())
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, expected[name].grad, atol=1e-4, rtol=1e-3)
    with pytest.raises(specloom.SpecloomError, match="takes no pixel_values"):
        pickle.loads(pickle.dumps(specloom.module(tmp_path)))(**inputs)


def test_an_encoder_is_refused():
    with pytest.raises(specloom.SpecloomError, match="is an encoder"):
        specloom.module(transformers.BertConfig(num_hidden_layers=1))
