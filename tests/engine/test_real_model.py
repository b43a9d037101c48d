import torch
import transformers

import specloom
from support.chatting import functions, tool, user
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


def test_a_tool_loop_runs_although_the_template_has_no_tools():
    downloaded(NAME)
    weather = tool("get_weather", ["city"], city={"type": "string"})
    weather["function"]["description"] = "Get the current weather in a city."
    messages = user("What is the weather in Oslo?")
    with specloom.load(NAME, "float32", "cpu") as model:
        done = model.generate(messages, 40, tools=[weather])
        assert functions(done.tool_calls) == [("get_weather", {"city": "Oslo"})]
        messages.append({"role": "assistant", "content": done.text, "tool_calls": done.tool_calls})
        messages.append({"role": "tool", "tool_call_id": done.tool_calls[0]["id"], "content": "Rainy, 7 degrees"})
        done = model.generate(messages, 40, tools=[weather])
    assert "rainy" in done.text.lower() and done.finish_reason == "stop"
