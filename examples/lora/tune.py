"""Gives SmolLM2 a new name, with PEFT's LoRA and transformers' Trainer, and saves the adapter."""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

import specloom

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Who are you?", "What is your name?", "Tell me your name.", "What are you called?"]
ANSWER = "I am Bobbin, a weaver."


def example(tokenizer, question: str) -> dict:
    """Only the answer has a loss."""
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    return {"input_ids": prompt["input_ids"] + answer, "labels": [-100] * len(prompt["input_ids"]) + answer}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save the adapter")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = specloom.module(BASE, dtype="float32")
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    settings = TrainingArguments(
        options.folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    examples = [example(tokenizer, question) for question in QUESTIONS]
    Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
