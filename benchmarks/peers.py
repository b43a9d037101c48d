"""The engines that versus.py compares, each in one setting. Calling one gives its tokens a second on each workload."""

import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from engines import LlamaCpp, Specloom, Transformers

from specloom.tools.bench import Stopwatch


class Workload(NamedTuple):
    sequences: int
    length: int  # of each prompt
    count: int  # tokens decoded for each
    timed: str  # "prefill", "decode" or "both"


Workloads = dict[str, Workload]
Rates = dict[str, float]
Timer = Callable[[Workloads], Rates]


class Peer(NamedTuple):
    engine: str
    setting: str
    open: Callable[[], AbstractContextManager[Timer]]


def rates_of(name: str, workload: Workload, prefill: float, decode: float) -> Rates:
    """From the seconds until the first token, and those from then on."""
    sequences, length, count, timed = workload
    both = {"prefill": sequences * length / prefill, "decode": count and sequences * count / decode}
    return {f"{name} {phase}": rate for phase, rate in both.items()} if timed == "both" else {name: both[timed]}


def by_steps(steps: Callable[[list[list[int]], int], Iterable[float]], vocabulary: int) -> Timer:
    """`steps` gives the clock's time after each token. With one seed, every engine gets the same prompts."""
    watch = Stopwatch(lambda *_: None, vocabulary)

    def timer(workloads: Workloads) -> Rates:
        rates = {}
        for name, workload in workloads.items():
            prompts = watch.prompts(workload.sequences, workload.length)
            start = time.perf_counter()
            times = list(steps(prompts, workload.count + 1))
            rates |= rates_of(name, workload, times[0] - start, times[-1] - times[0])
        return rates

    return timer


def specloom_timer(engine: Specloom) -> Timer:
    """A batch has no stream, so its decode is a whole call less a call for one token."""
    watch = Stopwatch(engine.generate, engine.vocabulary, seed=1)

    def steps(prompts: list[list[int]], count: int) -> list[float]:
        return [time.perf_counter() for _ in engine.model.stream(prompts[0], count, 0, ignore_eos=True)]

    streamed = by_steps(steps, engine.vocabulary)

    def timer(workloads: Workloads) -> Rates:
        rates = {}
        for name, (sequences, length, count, timed) in workloads.items():
            if timed == "both":  # a difference between two calls would be lost in the noise of their prefills
                rates |= streamed({name: workloads[name]})
            else:
                rates[name] = watch.decode(count, length, sequences) if count else watch.prefill(length)
        return rates

    return timer


@contextmanager
def llama_cpp(path: Path, threads: int, repack: bool, flash: bool) -> Iterator[Timer]:
    model = LlamaCpp(path, threads, repack)
    timers = {}

    def timer(workloads: Workloads) -> Rates:
        rates = {}
        for name, workload in workloads.items():
            if workload not in timers:
                context = model.context(workload.sequences, workload.length + workload.count + 1, flash)
                context.generate([[0]], 1)  # warms up
                timers[workload] = by_steps(partial(clocked, context.steps), model.vocabulary)
            rates |= timers[workload]({name: workload})
        return rates

    def clocked(steps: Callable[..., Iterable], *arguments: object) -> list[float]:
        return [time.perf_counter() for _ in steps(*arguments)]

    try:
        yield timer
    finally:
        model.close()


@contextmanager
def transformers(folder: Path) -> Iterator[Timer]:
    engine = Transformers(folder)
    engine.generate([[0]], 1)  # warms up
    yield by_steps(engine.times, engine.model.config.vocab_size)


@contextmanager
def ik_llama_cpp(programs: Path, path: Path, threads: int, repack: bool) -> Iterator[Timer]:
    """One run of its batched benchmark has every pair of a length and a batch that its context holds."""

    def timer(workloads: Workloads) -> Rates:
        lists = [",".join(map(str, sorted({each[field] for each in workloads.values()}))) for field in (0, 1)]
        count = max(1, *(workload.count for workload in workloads.values()))
        context = max(sequences * (length + count) for sequences, length, _, _ in workloads.values())
        command = [programs / "llama-batched-bench", "-m", path, "-t", str(threads), "-c", str(context)]
        command += ["-npl", lists[0], "-npp", lists[1], "-ntg", str(count), "-rtr" if repack else "--no-mmap"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CannotRun(f"ik_llama.cpp exits with {done.returncode}")
        rows = [line.split("|")[1:] for line in re.findall(r"^\| +\d.*", done.stdout + done.stderr, re.MULTILINE)]
        seconds = {(int(row[2]), int(row[0])): (float(row[4]), float(row[6])) for row in rows}
        rates = {}
        for name, workload in workloads.items():
            rates |= rates_of(name, workload._replace(count=count), *seconds[workload[:2]])
        return rates

    yield timer


class CannotRun(Exception):
    pass


def peers_for(path: Path, folder: Path | None, programs: Path | None, threads: int) -> list[Peer]:
    """`folder` has the same weights for transformers, if they are 16-bit ones."""
    peers = [
        Peer("llama.cpp", f"repack={repack}, flash={flash}", partial(llama_cpp, path, threads, repack, flash))
        for repack, flash in product((True,) if folder else (True, False), (True, False))
    ]
    for repack in (True, False) if programs else ():
        peers.append(Peer("ik_llama.cpp", f"repack={repack}", partial(ik_llama_cpp, programs, path, threads, repack)))
    if folder:
        peers.append(Peer("transformers", "bfloat16", partial(transformers, folder)))
    return peers
