"""Seconds from an image and a question to the first token, in specloom and in transformers, in one number format."""

import argparse
import statistics
import time

import numpy as np
import torch
import transformers
from PIL import Image

import specloom


def chat_of(seed: int, question: str) -> list[dict]:
    image = Image.fromarray(np.random.default_rng(seed).integers(256, size=(200, 640, 3), dtype=np.uint8))
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    ours = specloom.load(options.model, options.dtype, "cpu")
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=options.dtype)

    def in_transformers(chat: list[dict]) -> int:
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat, **settings).to(getattr(torch, options.dtype))
        return int(theirs.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])

    def in_specloom(chat: list[dict]) -> int:
        return ours.generate(chat, 1, 0).token_ids[0]

    sides = {
        "transformers": (in_transformers, "What is this?"),
        "specloom": (in_specloom, "What is this?"),
        "specloom, a second question": (in_specloom, "Is it bright?"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for seed in range(options.rounds + 1):  # each round has a new image, and the first is not counted
        for name, (run, question) in sides.items():
            chat = chat_of(seed, question)
            start = time.perf_counter()
            run(chat)
            seconds[name].append(time.perf_counter() - start)
    print("| Engine | Seconds to the first token |\n| --- | --- |")
    for name, own in seconds.items():
        print(f"| {name} | {statistics.median(own[1:]):.2f} |")


if __name__ == "__main__":
    main()
