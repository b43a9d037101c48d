"""specloom against the fastest other engine on the CPU. It needs `pip install llama-cpp-python`.

The peers are llama.cpp and ik_llama.cpp on the same GGUF file, and transformers on 16-bit weights. Each of their
settings gets a short trial. Those that lead or nearly lead a workload then take turns with specloom and with a probe
of the machine's ceilings, since its speed drifts. A ratio is the median, over the turns, of the ratio to the fastest.

    python benchmarks/versus.py --keep FOLDER --ik PROGRAMS --chart FILE.svg           the nine cases
    python benchmarks/versus.py --workloads long --formats Q8_0                        at 4,096 tokens of context
    python benchmarks/versus.py --gguf FILE                                            any file that both can load

host_costs.py has sampled requests, and versus_server.py has a server under 16 clients.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from engines import LlamaCpp, Specloom
from geometries import add_arguments
from gguf_files import FORMATS, SMALL_FORMATS, prepared
from peers import CannotRun, Peer, Rates, Workload, Workloads, peers_for, specloom_timer
from versus_report import chart, table

from specloom.engine.execute.placement import available_memory
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Probe
from specloom.kernels.cpu.threads import thread_count
from specloom.tools.bench import Stopwatch
from specloom.tools.profiling import latest_cost

WORKLOADS = {
    "prefill": Workload(1, 512, 0, "prefill"),
    "decode": Workload(1, 32, 32, "decode"),
    "batch": Workload(16, 32, 32, "decode"),
    "long": Workload(1, 4096, 32, "both"),
}
LEAST_AGREEMENT = 0.98  # of two engines' logits. Less means that they are not running the same model.
TRIAL_LENGTH = 512  # a shorter prompt gives each expert so few rows that it would rank the peers wrongly
NEAR = 0.85  # an engine whose trial has this share of the fastest one's speed takes part in the turns


def require_agreement(name: str, ours: Specloom, path: Path) -> None:
    prompt = list(range(100, 124))
    with closing(LlamaCpp(path, thread_count(), repack=False)) as peer:
        agreement = np.corrcoef(ours.logits(prompt), peer.context(1, len(prompt), False).logits(prompt))[0, 1]
    if not agreement >= LEAST_AGREEMENT:
        raise RuntimeError(f"the logits of {name} correlate at only {agreement:.3f} with llama.cpp's")


def contenders(peers: list[Peer], workloads: Workloads) -> dict[Peer, Workloads]:
    """Each engine's best setting for each workload, unless that is far behind another engine's."""
    short = {
        name: each._replace(length=min(each.length, TRIAL_LENGTH), count=each.count // 4)
        for name, each in workloads.items()
    }
    trials = {}
    for peer in peers:
        try:
            with peer.open() as timer:
                trials[peer] = timer(short)
        except CannotRun as reason:
            print(f"{reason}, so it is left out", file=sys.stderr)
    chosen: dict[Peer, Workloads] = {}
    for rate in trials[peers[0]]:
        ranked = sorted(trials, key=lambda peer: trials[peer][rate])
        name = rate.split()[0]
        for peer in {peer.engine: peer for peer in ranked}.values():
            if trials[peer][rate] >= NEAR * trials[ranked[-1]][rate]:
                chosen.setdefault(peer, {})[name] = workloads[name]
    return chosen


def cost_of_a_token(ours: Specloom, workload: Workload) -> tuple[float, float] | tuple[None, None]:
    """Its bytes and operations. This also records the steps."""
    sequences, length, count, timed = workload
    if timed == "both":
        return None, None
    Stopwatch(ours.generate, ours.vocabulary, seed=2).seconds(sequences, length, 2 if count else 1)
    size, work = latest_cost(ours.model)
    tokens = sequences if count else length
    return size / tokens, work / tokens


def alone(peer: Peer, workloads: Workloads) -> Rates:
    """For a model of which memory cannot hold a copy for each peer."""
    with peer.open() as timer:
        return timer(workloads)


def measure(case: str, path: Path, folder: Path | None, arguments: argparse.Namespace, probe: Probe) -> Iterator[dict]:
    workloads = {name: WORKLOADS[name] for name in arguments.workloads}
    chosen = contenders(peers_for(path, folder, arguments.ik, thread_count()), workloads)
    ours = Specloom(path)
    require_agreement(str(path), ours, path)
    costs = {name: cost_of_a_token(ours, workload) for name, workload in workloads.items()}
    own = specloom_timer(ours)
    turns = []
    with closing(ours.model), ExitStack() as stack:
        together = (len(chosen) + 1) * path.stat().st_size < available_memory(torch.device("cpu"))
        timers = {peer: stack.enter_context(peer.open()) if together else partial(alone, peer) for peer in chosen}
        for _ in range(arguments.repeats):
            turns.append((probe.measure(), own(workloads), {peer: timers[peer](chosen[peer]) for peer in chosen}))
    for name in turns[0][1]:
        theirs = {peer: [turn[2][peer][name] for turn in turns] for peer in chosen if name in turns[0][2][peer]}
        fastest = max(theirs, key=lambda peer: median(theirs[peer]))
        size, work = costs[name.split()[0]]
        yield {
            "case": case,
            "workload": name,
            "specloom": [rates[name] for _, rates, _ in turns],
            "peer": theirs[fastest],
            "engine": fastest.engine,
            "setting": fastest.setting,
            "ceilings": [asdict(ceilings) for ceilings, _, _ in turns],
            "bytes_per_token": size,
            "operations_per_token": work,
        }


def cases(arguments: argparse.Namespace, root: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """A name, a GGUF file, and the folder for transformers if that runs it."""
    yield from ((path.stem, path, None) for path in arguments.gguf)
    for geometry in () if arguments.gguf else arguments.geometry:
        for kind in arguments.formats:
            folder, path = prepared(geometry, arguments.layers, kind, root)
            yield f"{geometry} {kind}", path, folder if kind == "BF16" else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--formats", nargs="+", choices=FORMATS + SMALL_FORMATS, default=FORMATS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["prefill", "decode", "batch"])
    parser.add_argument("--ik", type=Path, metavar="PROGRAMS", help="the folder of ik_llama.cpp's llama-batched-bench")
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
