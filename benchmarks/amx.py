"""The AMX kernels against torch, which uses AMX through oneDNN, and against our own AVX-512 kernels.

The three take turns, and a ratio is the median of the ratios of the turns. That matters here: AMX runs several times
slower while another program uses the same core.

    python benchmarks/amx.py --keep FOLDER
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from cpu_kernels import attend, linear, seconds, weights
from engines import Specloom, Transformers
from geometries import add_arguments, save_random

from specloom.kernels.cpu import CpuBackend

SETS = ("amx", "avx512_vnni")
PROMPT = 512  # tokens

Contest = tuple[str, float, list[Callable[[], object]]]  # a name, the work of a turn, and SETS' turns and the peer's


def in_rotation(calls: list[Callable[[], object]]) -> Callable[[], object]:
    """Each turn has operands that are not in the cache."""
    rotation = cycle(calls)
    return lambda: next(rotation)()


def kernels() -> Iterator[Contest]:
    def ours(operations: list) -> list[Callable[[], object]]:
        return [in_rotation([CpuBackend(isa).lower([op]) for op in operations]) for isa in SETS]

    for rows, columns in [(6144, 1024), (1024, 3072), (4096, 4096)]:
        for tokens in (16, 512):
            operations, flop, _ = linear(tokens, rows, columns)
            x = operations[0].x[:, 0].bfloat16()
            peer = in_rotation([partial(F.linear, x, op.weight.matrix().contiguous()) for op in operations])
            yield f"Matmul {rows} x {columns}, {tokens} rows", flop / 1e9, [*ours(operations), peer]
    for tokens in (512, 4096):
        operations, flop, _ = attend(1, 0, tokens, 16, 8, 128)
        q, k, v = (torch.randn(1, heads, tokens, 128).bfloat16() for heads in (16, 8, 8))
        peer = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        yield f"Attention, 16/8 heads of 128, {tokens} rows", flop / 1e9, [*ours(operations), peer]


def prefills(arguments: argparse.Namespace, root: Path) -> Iterator[Contest]:
    def prefill(engine: Specloom | Transformers) -> None:
        engine.generate(torch.randint(1000, (1, PROMPT)).tolist(), 1)

    for geometry in arguments.geometry:
        folder = root / f"{geometry}-{arguments.layers or 'all'}"
        if not folder.exists():
            save_random(geometry, arguments.layers, folder)
        peer = Transformers(folder)
        for quantize in (None, "int8"):
            engines = []
            for isa in SETS:
                os.environ["SPECLOOM_CPU_ISA"] = isa
                engines.append(Specloom(folder, quantize))
            turns = [partial(prefill, engine) for engine in (*engines, peer)]
            yield f"Prefill, {geometry}, {quantize or 'bfloat16'}", PROMPT, turns
            turns.clear()  # frees these models before the next are loaded


def report(contests: Iterator[Contest], repeats: int) -> None:
    for name, work, turns in contests:
        times = [[seconds(turn) for turn in turns] for _ in range(1 + repeats)][1:]
        ratios = [f"{median(each[other] / each[0] for each in times):.2f}" for other in (2, 1)]
        print(f"| {name} | {median(work / each[0] for each in times):,.0f} | {' | '.join(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--keep", type=Path, help="a folder for the models (9 GB), so that they are made only once")
    arguments = parser.parse_args()
    print("| Case | GFLOP/s, or tokens a second | Over torch or transformers | Over AVX-512 |")
    print("| --- | --- | --- | --- |")
    report(kernels(), repeats=21)
    weights.cache_clear()
    with tempfile.TemporaryDirectory() as scratch:
        report(prefills(arguments, arguments.keep or Path(scratch)), repeats=5)


if __name__ == "__main__":
    main()
