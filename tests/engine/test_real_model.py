import torch
import transformers

import specloom
from support.hub import downloaded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_greedy_tokens_equal_transformers():
    folder = downloaded(NAME)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with specloom.load(NAME, "float32", "cpu") as model:
        done = model.generate(messages, 24)
        inputs = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert done.token_ids == expected.tolist()
    assert "Paris" in done.text
