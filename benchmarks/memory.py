"""Peak resident memory of loading a checkpoint and generating, each engine in a fresh process, and the time to load.

The ratio is (peak - baseline) / (weights + cache). The baseline is the interpreter with the engine
imported, and the cache is what the request's tokens need. The target is 1.2 or less. transformers
maps the files, so what it never reads, such as most rows of an untied table, does not count for it.
The files are read once beforehand, so the page cache is warm, and the yardsticks for the load are a
plain read of them and a first write to as much memory. A virtual machine is slow to supply memory that lay idle,
so the load is timed again just after twice its size was written and freed.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from geometries import add_arguments, save_random

MIB = 2**20


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ours(folder: Path, prompt: list[int], count: int, recycled: int = 0) -> tuple[int, int, float]:
    from specloom import load

    if recycled:
        first_touch(recycled)
    baseline = psutil.Process().memory_info().rss
    start = time.perf_counter()
    model = load(folder, "bfloat16", "cpu")
    seconds = time.perf_counter() - start
    model.generate(prompt, count, ignore_eos=True)
    return baseline, peak(), seconds


def theirs(folder: Path, prompt: list[int], count: int, recycled: int = 0) -> tuple[int, int, float]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    if recycled:
        first_touch(recycled)
    baseline = psutil.Process().memory_info().rss
    start = time.perf_counter()
    model = model_class.from_pretrained(folder, dtype=torch.bfloat16)
    seconds = time.perf_counter() - start
    model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return baseline, peak(), seconds


def needed(folder: Path, tokens: int) -> int:
    from specloom.engine.load.opening import open_source
    from specloom.tools.inspection import inspect

    source = open_source(folder)
    found = inspect(source, source.blueprint(None, None), "bfloat16", "cpu", "auto")
    return found.weight_bytes + tokens * found.bytes_per_token + found.window_bytes + found.bytes_per_sequence


def read_through(path: Path) -> tuple[int, float]:
    """The bytes of a file or a folder, and the seconds that a second read of them takes."""
    buffer = bytearray(MIB)
    files = [path] if path.is_file() else list(path.iterdir())
    for _ in range(2):
        start = time.perf_counter()
        for each in files:
            with each.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
    return sum(each.stat().st_size for each in files), time.perf_counter() - start


def first_touch(size: int) -> float:
    """The seconds that the system takes to supply so much new memory, on every thread."""
    from specloom.kernels.cpu.arena import Region

    memory = Region.of(size).take(size)
    start = time.perf_counter()
    memory.fill_(1)
    return time.perf_counter() - start


def report(name: str, path: Path, engines: dict, arguments: argparse.Namespace, fresh: ProcessPoolExecutor) -> None:
    need = fresh.submit(needed, path, arguments.prompt + arguments.decode).result()
    for label, engine in engines.items():
        size, plain = read_through(path)
        baseline, top, seconds = fresh.submit(engine, path, list(range(arguments.prompt)), arguments.decode).result()
        sizes = " | ".join(f"{each / MIB:,.0f}" for each in (need, baseline, top))
        touch = fresh.submit(first_touch, size).result()
        read_through(path)
        again = fresh.submit(engine, path, [0], 1, recycled=2 * size).result()[2]
        times = " | ".join(f"{each / size * 1e9:.2f}" for each in (seconds, again, plain, touch))
        print(f"| {name} | {label} | {sizes} | {(top - baseline) / need:.2f} | {times} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files to load in place of the geometries")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--decode", type=int, default=32, help="tokens")
    arguments = parser.parse_args()
    sizes = "Weights + cache, MiB | Baseline, MiB | Peak, MiB"
    times = "Load, s/GB | In recycled memory | Read | New memory"
    print(f"| Model | Engine | {sizes} | Ratio | {times} |\n" + "| --- " * 10 + "|")
    # A child starts with its parent's peak, so the parent does none of the work.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for path in arguments.gguf:
            report(path.stem, path, {"specloom": ours}, arguments, fresh)
        for name in () if arguments.gguf else arguments.geometry:
            with tempfile.TemporaryDirectory() as folder:
                fresh.submit(save_random, name, arguments.layers, Path(folder)).result()
                report(name, Path(folder), {"specloom": ours, "transformers": theirs}, arguments, fresh)


if __name__ == "__main__":
    main()
