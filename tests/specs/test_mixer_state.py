"""Recurrent states in the engine: saved for the prefix cache, rolled back after a draft, and divided among ranks."""

import random

import pytest

import specloom
from specloom.engine.model import engine_of
from specloom.parity.reference import logits_of, stock_reference
from support import tiny

# With so few words, the prompt holds a continuation to propose for almost any three tokens.
BASE = {"vocab_size": 4, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "pad_token_id": 0}
BASE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
CONFIGS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 7},
    "kimi_linear": {"linear_num_heads": 4, "linear_head_dim": 5, "first_k_dense_replace": 2},
}
PROMPT = random.Random(0).choices(range(4), k=90)


def saved(folder, model_type):
    config = BASE | CONFIGS[model_type] | {"model_type": model_type}
    module = stock_reference(model_type).build(config, seed=0)
    module.save_pretrained(folder)
    tiny.write_json(folder / "config.json", config)
    return module


def assert_continues(model, module):
    prompts = [PROMPT, PROMPT[:3]]
    for _ in range(2):
        answers = model.generate_batch(prompts, 8, temperature=0, ignore_eos=True, logprobs=0)
        for prompt, answer in zip(prompts, answers, strict=True):
            expected = logits_of(module, prompt + answer.token_ids[:-1])[len(prompt) - 1 :].log_softmax(-1).max(-1)
            assert answer.token_ids == expected.indices.tolist()
            assert [token.logprob for token in answer.logprobs] == pytest.approx(expected.values.tolist(), abs=2e-4)
    assert answers[0].cached_tokens == len(PROMPT) - 1
    assert engine_of(model).stepper.counts.guessed


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_state_survives_chunks_batches_prefixes_and_speculation(tmp_path, backend, model_type):
    module = saved(tmp_path, model_type)
    with specloom.load(tmp_path, "float32", "cpu", backend, max_batch_tokens=29, speculate=3) as model:
        assert_continues(model, module)


def test_ranks_sum_what_selects_the_scan(tmp_path):
    module = saved(tmp_path, "jamba")
    with specloom.load(tmp_path, "float32", "cpu", tensor_parallel=2, speculate=3, memory="64MiB") as model:
        assert_continues(model, module)
