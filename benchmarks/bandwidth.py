"""The share of the memory's bandwidth at which one sequence is decoded, with the host's time included.

A shared machine's bandwidth changes within seconds, so a few tokens and a probe take many short turns.

    python benchmarks/bandwidth.py FILE...
"""

import argparse
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from engines import Specloom

from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Probe
from specloom.tools.profiling import latest_cost

PROMPT = list(range(100, 132))
TOKENS = 8


def seconds_a_token(ours: Specloom) -> float:
    times = [time.perf_counter() for _ in ours.model.stream(PROMPT, TOKENS + 1, 0, ignore_eos=True)]
    return (times[-1] - times[0]) / TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    probe = Probe(CpuBackend().library)
    print("| File | Decode, GB/s | Probe, GB/s | Share |\n| --- | --- | --- | --- |")
    for path in arguments.files:
        ours = Specloom(path)
        with closing(ours.model):
            seconds_a_token(ours)  # records the steps
            size, _ = latest_cost(ours.model)
            turns = [(size / seconds_a_token(ours), probe.bytes_read()) for _ in range(arguments.repeats)]
        rate, ceiling = (median(each) / 1e9 for each in zip(*turns, strict=True))
        print(f"| {path.stem} | {rate:.1f} | {ceiling:.1f} | {median(a / b for a, b in turns):.0%} |", flush=True)


if __name__ == "__main__":
    main()
