"""Peak resident memory of loading a bfloat16 checkpoint and generating, each engine in a fresh process.

The ratio is (peak - baseline) / (weights + cache). The baseline is the interpreter with the engine
imported, and the cache is what the request's tokens need. The target is 1.2 or less. transformers
maps the files, so what it never reads, such as most rows of an untied table, does not count for it.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from geometries import add_arguments, save_random

MIB = 2**20


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ours(folder: Path, prompt: list[int], count: int) -> tuple[int, int]:
    from specloom import load

    baseline = psutil.Process().memory_info().rss
    load(folder, "bfloat16", "cpu").generate(prompt, count, ignore_eos=True)
    return baseline, peak()


def theirs(folder: Path, prompt: list[int], count: int) -> tuple[int, int]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    baseline = psutil.Process().memory_info().rss
    model = model_class.from_pretrained(folder, dtype=torch.bfloat16)
    model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return baseline, peak()


def needed(folder: Path, tokens: int) -> int:
    from specloom.engine.inspection import inspect
    from specloom.engine.sources import open_source

    source = open_source(folder)
    found = inspect(source, source.blueprint(None, None), "bfloat16", "cpu", "auto")
    return found.weight_bytes + tokens * found.bytes_per_token + found.bytes_per_sequence


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--decode", type=int, default=32, help="tokens")
    arguments = parser.parse_args()
    print("| Geometry | Engine | Weights + cache, MiB | Baseline, MiB | Peak, MiB | Ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    # A child starts with its parent's peak, so the parent does none of the work.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in arguments.geometry:
            with tempfile.TemporaryDirectory() as path:
                folder, prompt = Path(path), list(range(arguments.prompt))
                fresh.submit(save_random, name, arguments.layers, folder).result()
                need = fresh.submit(needed, folder, arguments.prompt + arguments.decode).result()
                for label, engine in (("specloom", ours), ("transformers", theirs)):
                    baseline, top = fresh.submit(engine, folder, prompt, arguments.decode).result()
                    sizes = " | ".join(f"{size / MIB:,.0f}" for size in (need, baseline, top))
                    print(f"| {name} | {label} | {sizes} | {(top - baseline) / need:.2f} |", flush=True)


if __name__ == "__main__":
    main()
