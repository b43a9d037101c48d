"""specloom against llama.cpp and transformers on the CPU. It needs `pip install llama-cpp-python`.

specloom and llama.cpp load one GGUF file into one process; transformers gets the same bfloat16 weights. All use
the same threads, and take turns with a probe of the machine's ceilings, since its speed drifts. A ratio is the
median of the ratios of those turns. llama.cpp runs its first turn with flash attention on and off, and keeps the
faster.

    python benchmarks/versus.py --keep FOLDER --chart docs/speed.svg     the nine cases
    python benchmarks/versus.py --workloads long --formats Q8_0          at 4,096 tokens of context
    python benchmarks/versus.py --gguf FILE                              any file that both can load
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from engines import LlamaContext, LlamaCpp, Specloom, Transformers
from geometries import add_arguments
from gguf_files import FORMATS, prepared
from versus_report import chart, table

from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Probe
from specloom.kernels.cpu.threads import thread_count
from specloom.tools.bench import Stopwatch
from specloom.tools.profiling import latest_cost

DECODE = 32  # tokens, after a prompt of as many
# The sequences, the tokens of each prompt, and the tokens decoded.
WORKLOADS = {"prefill": (1, 512, 0), "decode": (1, DECODE, DECODE), "batch": (16, DECODE, DECODE)}
WORKLOADS["long"] = (1, 4096, DECODE)
LEAST_AGREEMENT = 0.98  # of two engines' logits. Less means that they are not running the same model.

Turn = Callable[[], dict[str, float]]  # tokens a second, by the name of the workload


def turn(engine, vocabulary: int, workload: str) -> Turn:
    """With one seed, every engine gets the same prompts."""
    watch = Stopwatch(engine.generate, vocabulary)
    (sequences, length, count) = WORKLOADS[workload]

    def long() -> dict[str, float]:
        # A difference between two such calls would be lost in the noise of their prefills.
        (prompt,) = watch.prompts(1, length)
        times = [time.perf_counter()]
        if isinstance(engine, LlamaContext):
            steps = engine.steps([prompt], count + 1)
        else:
            steps = engine.model.stream(prompt, count + 1, 0, ignore_eos=True)
        times += [time.perf_counter() for _ in steps]
        return {"long prefill": length / (times[1] - times[0]), "long decode": count / (times[-1] - times[1])}

    def run() -> dict[str, float]:
        watch.seconds(1, 8, 2)  # warms up
        if workload == "long":
            return long()
        return {workload: watch.decode(count, length, sequences) if count else watch.prefill(length)}

    return run


def require_agreement(name: str, ours: Specloom, peer: LlamaCpp) -> None:
    prompt = list(range(100, 124))
    agreement = np.corrcoef(ours.logits(prompt), peer.context(1, len(prompt), False).logits(prompt))[0, 1]
    if not agreement >= LEAST_AGREEMENT:
        raise RuntimeError(f"the logits of {name} correlate at only {agreement:.3f} with llama.cpp's")


def measure(case: str, path: Path, folder: Path | None, arguments: argparse.Namespace, probe: Probe) -> Iterator[dict]:
    ours = Specloom(path)
    peer = LlamaCpp(path, thread_count())
    require_agreement(str(path), ours, peer)
    baseline = Transformers(folder) if folder else None
    for workload in arguments.workloads:
        sequences, length, count = WORKLOADS[workload]
        timed = partial(turn, vocabulary=ours.vocabulary, workload=workload)
        own = timed(ours)
        theirs = {flash: timed(peer.context(sequences, length + count + 1, flash)) for flash in (True, False)}
        if workload != "long":  # this also records the steps
            Stopwatch(ours.generate, ours.vocabulary, seed=1).seconds(sequences, length, 2 if count else 1)
            size, work = latest_cost(ours.model)
        turns = []
        for _ in range(1 if workload == "long" else arguments.repeats):
            ceilings = probe.measure()
            rates = own()
            tried = {flash: run() for flash, run in theirs.items()}
            best = max(tried, key=lambda flash: geometric_mean(tried[flash].values()))
            theirs = {best: theirs[best]}
            turns.append((asdict(ceilings), rates, {key: max(each[key] for each in tried.values()) for key in rates}))
        if workload == "long":
            size, work = latest_cost(ours.model)
        slowest = timed(baseline)() if baseline and workload in arguments.transformers else {}
        for name in turns[0][1]:
            tokens = sequences if count else length
            yield {
                "case": case,
                "workload": name,
                "specloom": [rates[name] for _, rates, _ in turns],
                "llama.cpp": [rates[name] for _, _, rates in turns],
                "transformers": slowest.get(name),
                "ceilings": [ceilings for ceilings, _, _ in turns],
                "bytes_per_token": None if name == "long prefill" else size / tokens,
                "operations_per_token": None if name == "long prefill" else work / tokens,
            }
    peer.close()


def cases(arguments: argparse.Namespace, root: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """A name, a GGUF file, and the folder for transformers if that runs it."""
    yield from ((path.stem, path, None) for path in arguments.gguf)
    for geometry in () if arguments.gguf else arguments.geometry:
        for kind in arguments.formats:
            folder, path = prepared(geometry, arguments.layers, kind, root)
            yield f"{geometry} {kind}", path, folder if kind == "BF16" and arguments.transformers else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    usual = ["prefill", "decode", "batch"]
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument(
        "--transformers", nargs="*", choices=usual, default=usual, help="the workloads that it runs, once"
    )
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files to run in place of the geometries")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--keep", type=Path, help="a folder for the models (25 GB), so that they are made only once")
    parser.add_argument("--json", type=Path, help="a file for every measurement")
    parser.add_argument("--chart", type=Path, help="an SVG file for the chart")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    LlamaCpp.silence()
    backend = CpuBackend()
    results = []
    probe = Probe(backend.library)
    with tempfile.TemporaryDirectory() as scratch:
        (root := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for case in cases(arguments, root):
            for result in measure(*case, arguments, probe):
                results.append(result)
                print(table([result], whole=False), flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1))
    print(f"\nTokens a second on {thread_count()} threads, with {backend.isa} kernels.\n\n{table(results)}")
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
