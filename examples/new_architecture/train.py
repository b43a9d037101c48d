"""Trains the architecture in braid.yaml on the bytes of a text file, and saves it with its spec and a tokenizer."""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import specloom

HERE = Path(__file__).resolve().parent
CONFIG = {
    "model_type": "braid",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "head_dim": 32,
    "sliding_window": 16,
}
BATCH = 8
LENGTH = 64


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save the model")
    parser.add_argument("--text", type=Path, default=HERE.parents[1] / "LICENSE")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)

    tokenizer = byte_tokenizer()
    text = " ".join(options.text.read_text(encoding="utf-8").split())
    windows = torch.tensor(tokenizer.encode(text)).unfold(0, LENGTH, 1)

    model = specloom.module(CONFIG, spec=HERE / "braid.yaml")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=options.steps, pct_start=0.1)
    torch.manual_seed(0)
    for step in range(options.steps):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0 or step == options.steps - 1:
            print(f"step {step}: loss {loss.item():.3f}")

    model.save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
