"""The two examples, and Trainer."""

import runpy
from pathlib import Path

import openai
import pytest
import torch
import transformers

import specloom
from support import serving, tiny
from support.hub import downloaded

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_new_architecture_learns_a_text_and_generates_it(tmp_path, cli):
    (tmp_path / "text").write_text("The warp runs along the cloth, and the weft runs across it. " * 4)
    main = runpy.run_path(str(EXAMPLES / "new_architecture" / "train.py"))["main"]
    main([str(tmp_path / "model"), "--text", str(tmp_path / "text"), "--steps", "40"])
    outcome = cli("generate", tmp_path / "model", "The warp runs", "--temperature", 0, "--max-new-tokens", 46)
    assert "along the cloth, and the weft runs across it." in outcome.out


def test_a_lora_for_a_real_model_is_trained_and_served(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "lora" / "tune.py"))
    downloaded(example["BASE"])
    example["main"]([str(tmp_path), "--steps", "8"])
    with specloom.load(tmp_path) as model, serving.in_thread(model) as address:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{address.port}/v1", api_key="none")
        (served,) = client.models.list()
        messages = [{"role": "user", "content": "Who are you?"}]
        answer = client.chat.completions.create(model=served.id, messages=messages, temperature=0, max_tokens=12)
    assert "Bobbin" in answer.choices[0].message.content


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_accumulates_evaluates_and_resumes_as_with_transformers(tmp_path, smoothing):
    tiny.saved(tmp_path / "base", "qwen3_moe")
    data = [{"input_ids": tiny.tokens(9, seed), "labels": [-100] * seed + tiny.tokens(9 - seed)} for seed in range(8)]
    options = {"max_steps": 2, "save_steps": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    options |= {"optim": "sgd", "learning_rate": 0.1, "label_smoothing_factor": smoothing, "report_to": "none"}

    def trained(model, name, resume=None):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path / name, **options), None, data)
        trainer.train(resume)
        return model.state_dict(), trainer.predict(data).predictions

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", experts_implementation="eager")
    expected = trained(theirs, "theirs")
    torch.testing.assert_close(trained(specloom.module(tmp_path / "base"), "ours"), expected)
    resumed = trained(specloom.module(tmp_path / "base"), "again", str(tmp_path / "ours" / "checkpoint-1"))
    torch.testing.assert_close(resumed, expected)
