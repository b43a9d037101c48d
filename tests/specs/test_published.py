"""Checkpoints as their authors published them, with the names and buffers of their day."""

import pytest
import torch
import transformers

import specloom
from support.hub import downloaded

PROMPT, NEW_TOKENS = "The history of the printing press begins", 24


@pytest.fixture(scope="module", params=["openai-community/gpt2", "distilbert/distilgpt2"])
def published(request):
    """The model's name, and transformers' greedy tokens."""
    folder = downloaded(request.param)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = reference.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    return request.param, tokens[inputs["input_ids"].shape[1] :].tolist()


def test_greedy_tokens_equal_transformers(published, backend):
    name, expected = published
    with specloom.load(name, "float32", "cpu", backend) as model:
        assert model.generate(PROMPT, NEW_TOKENS, 0).token_ids == expected
