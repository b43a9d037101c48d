"""What each of two ranks holds and reads, against one rank in the same run. The target is 60% or less.

Resident memory is taken after loading, less that of the same process with a toy model. Linux only.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from geometries import add_arguments, save_random

MIB = 2**20
TOY = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
TOY |= {"num_hidden_layers": 1, "num_attention_heads": 8}


def measure(folder: Path, ranks: int) -> list[tuple[int, int, int]]:
    """For each rank, in bytes: weights held, read, and resident."""
    from specloom import from_config, load
    from specloom.engine.model import loaded_of
    from specloom.engine.parallel.followers import keeping_followers
    from specloom.kernels.collectives import Ranks

    def figures() -> list[tuple[int, int]]:
        processes = [psutil.Process(), *psutil.Process().children()]
        return [(process.io_counters().read_chars, process.memory_info().rss) for process in processes]

    with keeping_followers():
        from_config(TOY, "cpu", tensor_parallel=ranks, memory="64MiB")
        before = figures()
        model = load(folder, "bfloat16", "cpu", tensor_parallel=ranks)
        shards = (loaded_of(model).blueprint.again(Ranks(rank, ranks)) for rank in range(ranks))
        return [
            (shard.decoder.weights.nbytes(model.dtype), after[0] - start[0], after[1] - start[1])
            for start, after, shard in zip(before, figures(), shards, strict=True)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--checkpoint", type=Path, help="a folder of 16-bit weights, in place of random ones")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    print("| Model | Rank | Weights held, MiB | Read, MiB | Resident, MiB |")
    print("| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in [arguments.checkpoint.name] if arguments.checkpoint else arguments.geometry:
            with tempfile.TemporaryDirectory() as path:
                if not (folder := arguments.checkpoint):
                    fresh.submit(save_random, name, arguments.layers, folder := Path(path)).result()
                (alone,), split = (fresh.submit(measure, folder, ranks).result() for ranks in (1, arguments.ranks))
            rows = {"alone": alone} | {f"{rank} of {len(split)}": sizes for rank, sizes in enumerate(split)}
            for label, sizes in rows.items():
                cells = (f"{size / MIB:,.0f} ({size / whole:.0%})" for size, whole in zip(sizes, alone, strict=True))
                print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
