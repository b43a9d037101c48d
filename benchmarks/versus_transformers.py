"""Prefill and decode in bfloat16 on the CPU, as ratios to transformers.

Both engines load one checkpoint into one process, use the same threads and take turns, since a
machine's speed drifts. A ratio is the median of the ratios of those turns.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from geometries import GEOMETRIES, add_arguments, save_random

import specloom
from specloom.engine.speed import Generate, Stopwatch

Workload = Callable[[Stopwatch], float]  # tokens a second


def load_ours(folder: Path) -> Generate:
    model = specloom.load(folder, "bfloat16", "cpu", "cpu")
    return lambda prompts, count: model.generate_batch(prompts, count, temperature=0, ignore_eos=True)


def load_theirs(folder: Path) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            done = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        if done.shape[1] != ids.shape[1] + count:
            raise RuntimeError("transformers stopped early, which would flatter it")

    return generate


def compare(name: str, folder: Path, workloads: dict[str, Workload], repeats: int) -> None:
    # With one seed, the two get the same prompts.
    watches = [Stopwatch(load(folder), GEOMETRIES[name]["vocab_size"]) for load in (load_ours, load_theirs)]
    for watch in watches:  # warms up, and brings mapped weights into memory
        watch.seconds(1, 64, 4)
    for label, workload in workloads.items():
        turns = [[workload(watch) for watch in watches] for _ in range(repeats)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(a / b for a, b in turns)
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {name} | {label} | {ours:.1f} | {theirs:.1f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--prefill", type=int, default=512, help="tokens")
    parser.add_argument("--decode", type=int, default=32, help="tokens, after a prompt of 32")
    parser.add_argument("--batch", type=int, default=16, help="sequences; 0 leaves this workload out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()  # it warns of each GPU-only kernel that it lacks
    workloads: dict[str, Workload] = {
        "prefill": lambda watch: watch.prefill(arguments.prefill),
        "decode": lambda watch: watch.decode(arguments.decode),
    }
    if arguments.batch:
        workloads[f"batch {arguments.batch}"] = lambda watch: watch.decode(arguments.decode, sequences=arguments.batch)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"Tokens a second on {arguments.threads} threads; {versions}.\n")
    print("| Geometry | Workload | specloom | transformers | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in arguments.geometry:
        with tempfile.TemporaryDirectory() as folder:
            save_random(name, arguments.layers, Path(folder))
            compare(name, Path(folder), workloads, arguments.repeats)


if __name__ == "__main__":
    main()
