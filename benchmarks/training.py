"""A training step of specloom.module against transformers': forward, backward and AdamW, on the same weights.

Each side runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from geometries import GEOMETRIES

MODELS = {
    "dense": GEOMETRIES["qwen3-0.6b"],
    "hybrid": GEOMETRIES["qwen3.5-0.8b"],
    "mixture": {  # Granite 3.1 1B-A400M
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "attention_multiplier": 0.015625,
        "tie_word_embeddings": True,
    },
}
SIDES = ("specloom", "transformers")


def cut(sizes: dict, layers: int) -> dict:
    """The vocabulary shrinks with the layers, so that the head keeps its share of the work."""
    vocabulary = sizes["vocab_size"] * layers // sizes["num_hidden_layers"]
    return sizes | {"num_hidden_layers": layers, "vocab_size": vocabulary, "max_position_embeddings": 32_768}


def save_sizes(sizes: dict, folder: Path) -> None:
    """As transformers starts a model, so that the loss and the gradients are of the usual size."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes)).save_pretrained(folder)


def measure(side: str, folder: str, options: argparse.Namespace) -> dict:
    import torch
    import transformers

    import specloom

    if side == "specloom":
        model = specloom.module(folder, dtype="float32")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.to(options.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    generator = torch.Generator().manual_seed(0)
    seconds = []
    losses = []
    for _ in range(1 + options.steps):
        ids = torch.randint(model.config.vocab_size, (options.batch, options.length), generator=generator)
        ids = ids.to(options.device)
        start = time.perf_counter()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=options.autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if ids.is_cuda else 1024 * resource.getrusage(0).ru_maxrss
    return {"seconds": statistics.median(seconds[1:]), "peak": peak, "loss": losses[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=4, help="a hybrid needs a multiple of 4")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=2, help="that are timed, after one that is not")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*options.child, options)))
        return
    print("| Model | specloom | transformers | Speed | Peak memory | transformers' | Last losses |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in options.model:
        with tempfile.TemporaryDirectory() as folder:
            save_sizes(cut(MODELS[name], options.layers), Path(folder))
            commands = ([sys.executable, *sys.argv, "--child", side, folder] for side in SIDES)
            ours, theirs = (json.loads(subprocess.check_output(command).splitlines()[-1]) for command in commands)
        print(
            f"| {name} | {ours['seconds']:.2f} s | {theirs['seconds']:.2f} s "
            f"| {theirs['seconds'] / ours['seconds']:.2f}x "
            f"| {ours['peak'] / 2**30:.2f} GiB | {theirs['peak'] / 2**30:.2f} GiB "
            f"| {ours['loss']:.4f}, {theirs['loss']:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
