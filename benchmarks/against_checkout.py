"""This checkout's speed against another's, such as a release, to see whether a change has cost anything.

    python benchmarks/against_checkout.py OTHER

OTHER must have its kernels built, with `python setup.py build_ext --inplace`. Each checkout runs in a process of its
own, and they take turns on the same weights and prompts. A ratio is the median over the turns, with its range.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import environ
from pathlib import Path

from geometries import add_arguments, save_random

FORMATS = ("bfloat16", "int8", "int4")
WORKLOADS = ("prefill", "decode", "stream", "batch")
PREFILL = 512  # tokens
DECODE = 32  # tokens, after a prompt of as many
BATCH = 16  # sequences


def answer_turns(folder: str, format: str) -> None:
    """For each workload named on standard input, prints tokens a second. It uses only the public functions."""
    import specloom

    model = specloom.load(folder, device="cpu", backend="cpu", quantize=None if format == "bfloat16" else format)
    draw = random.Random(0)

    def prompt(length: int) -> list[int]:
        return draw.choices(range(100_000), k=length)

    def seconds(sequences: int, length: int, count: int) -> float:
        prompts = [prompt(length) for _ in range(sequences)]
        start = time.perf_counter()
        model.generate_batch(prompts, count, 0, ignore_eos=True)
        return time.perf_counter() - start

    def decode(sequences: int) -> float:
        return sequences * DECODE / (seconds(sequences, DECODE, DECODE + 1) - seconds(sequences, DECODE, 1))

    def stream() -> float:
        times = [time.perf_counter() for _ in model.stream(prompt(DECODE), DECODE + 1, 0, ignore_eos=True)]
        return DECODE / (times[-1] - times[0])

    workloads = {
        "prefill": lambda: PREFILL / seconds(1, PREFILL, 1),
        "decode": lambda: decode(1),
        "stream": stream,
        "batch": lambda: decode(BATCH),
    }
    print("loaded", flush=True)
    for line in sys.stdin:
        print(workloads[line.strip()](), flush=True)


@contextmanager
def started(checkout: Path, folder: str, format: str) -> Iterator[Callable[[str], float]]:
    command = [sys.executable, "-c", f"import against_checkout; against_checkout.answer_turns({folder!r}, {format!r})"]
    variables = environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, cwd=Path(__file__).parent, text=True, **pipes) as process:
        if not process.stdout.readline():  # two that loaded at once would fight for the cores
            sys.exit(f"{checkout} could not load the model.")

        def rate(workload: str) -> float:
            print(workload, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield rate


def ratios(ours: Callable[[str], float], theirs: Callable[[str], float], workload: str, repeats: int) -> list[float]:
    """A first turn warms both up. They then alternate in going first."""
    found = []
    for turn in range(repeats + 1):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        rates = {side: side(workload) for side in order}
        found.append(rates[ours] / rates[theirs])
    return sorted(found[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    add_arguments(parser)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.other / "src" / "specloom").is_dir():
        parser.error(f"{arguments.other} is not a checkout of specloom.")
    checkouts = (Path(__file__).parents[1], arguments.other)
    medians: dict[str, list[float]] = {workload: [] for workload in WORKLOADS}
    print("| Model | Weights |", " | ".join(WORKLOADS), "|\n" + "| --- " * (2 + len(WORKLOADS)) + "|")
    for geometry in arguments.geometry:
        with tempfile.TemporaryDirectory() as folder:
            save_random(geometry, arguments.layers, Path(folder))
            for format in arguments.formats:
                cells = []
                with ExitStack() as stack:
                    ours, theirs = (stack.enter_context(started(each, folder, format)) for each in checkouts)
                    for workload in WORKLOADS:
                        found = ratios(ours, theirs, workload, arguments.repeats)
                        medians[workload].append(statistics.median(found))
                        cells.append(f"{statistics.median(found):.2f} ({found[0]:.2f} to {found[-1]:.2f})")
                print(f"| {geometry} | {format} |", " | ".join(cells), "|", flush=True)
    means = (f"{statistics.geometric_mean(medians[workload]):.2f}" for workload in WORKLOADS)
    print("| Geometric mean | |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
