"""Qwen3.6-35B-A3B's geometry in 6 GiB: random int4 weights, about 19 GB, with the experts streamed from disk.

A fresh process reads the prompt once, and then decodes with the page cache cold (emptied before every token) and
warm, with and without prefetching. Warm tokens are those of an answer that was just generated once, so the page cache
need not hold the whole model; the expert cache holds only the last few tokens' experts, and gains nothing by it.
The peer is a plain pread of the same experts, on one thread. Tokens are sampled
and the routers are random, so one token says little of the next one's experts: a trained model repeats itself more.
It needs Linux, and exits with 1 if the peak resident memory is not under the budget.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from memory import peak

GEOMETRY = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": False,
}
STOCK = 2048  # random rows of each width, from which every quantised matrix is drawn
PEER_EXPERTS = 200


def write_model(folder: Path, config: dict[str, Any]) -> None:
    import torch

    from specloom.engine.load.opening import config_source
    from specloom.tools.convert.receipts import Receipts
    from specloom.tools.convert.writing import Writer
    from specloom.weights.quantize.precision import Precision, choose_storage
    from specloom.weights.quantize.rounding import quantize
    from specloom.weights.readers.converted_folder import WEIGHTS
    from specloom.weights.transfer import randomize

    @cache
    def stock(scheme: Any, columns: int, spread: float) -> torch.Tensor:
        return quantize(torch.randn(STOCK, columns) * spread, scheme)

    torch.manual_seed(0)
    decoder = config_source(config).blueprint(None, None).decoder
    choose_storage(Precision.of("int4"), [decoder])
    writer = Writer([decoder], lambda _: torch.bfloat16)
    parameters = decoder.weights.parameters
    if (free := shutil.disk_usage(folder).free) < writer.size:
        sys.exit(f"{folder} has {free / 1e9:.1f} GB free, and the model takes {writer.size / 1e9:.1f} GB. Use --keep.")
    with writer.into(folder / WEIGHTS, Receipts(folder / "receipts")):  # they are never saved
        randomize([parameter for parameter in parameters if not parameter.scheme], 0)  # the routers among them
        for parameter in (parameter for parameter in parameters if parameter.scheme):
            columns = parameter.columns.size
            # A large table keeps tokens distinct through the layers, so that they spread over the experts.
            rows = stock(parameter.scheme, columns, 10.0 if parameter.role == "embedding" else columns**-0.5)
            for index in range(parameter.stack.size if parameter.stack else 1):
                parameter.write(index, 0, rows.index_select(0, torch.randint(STOCK, (parameter.rows.size,))))
        writer.flush()
    (folder / "config.json").write_text(json.dumps(config))


def drop_cached(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def pread_rate(path: Path, extents: list[tuple[Path, int, int]]) -> float:
    """Bytes a second."""
    buffer = memoryview(bytearray(max(length for _, _, length in extents)))
    with path.open("rb") as file:
        start = time.perf_counter()
        size = sum(os.preadv(file.fileno(), [buffer[:length]], first) for _, first, length in extents)
        return size / (time.perf_counter() - start)


def measure(folder: Path, arguments: argparse.Namespace) -> bool:
    """Whether it stayed under the budget."""
    import specloom
    from specloom.engine.expert_streaming.streaming import set_prefetch
    from specloom.engine.model import engine_of, inputs_of, loaded_of
    from specloom.engine.sampling.sampler import SamplingOptions
    from specloom.engine.sizes import parse_size
    from specloom.weights.readers.converted_folder import WEIGHTS

    path = folder / WEIGHTS
    process = psutil.Process()
    draw = random.Random(0)
    model = specloom.load(folder, device="cpu", memory=arguments.memory, expert_cache=arguments.expert_cache)
    engine = engine_of(model)
    stacks = loaded_of(model).stacks
    if engine.stats().experts is None:
        sys.exit("The model fits, so nothing is streamed. Lower --memory, or give --expert-cache.")
    experts = [extents for mixture in stacks[0].weights.mixtures for extents in mixture.source.stored.extents]
    sample = [extent for extents in draw.sample(experts, PEER_EXPERTS) for extent in extents]
    prompt = [draw.randrange(GEOMETRY["vocab_size"]) for _ in range(arguments.prompt)]

    def answer(seed: int) -> Iterator[Any]:
        """After the first, each finds the prompt in the prefix cache. Unlike a stream, it never runs ahead."""
        options = SamplingOptions(max_new_tokens=arguments.decode + 2, temperature=1.0, seed=seed, ignore_eos=True)
        job = inputs_of(model).generation(prompt, options)
        with engine.held() as step, engine.running([job]):
            while not job.done:
                while not job.pieces and not job.done:
                    step()
                if job.error:
                    raise job.error
                yield job.pieces.popleft()

    def row(label: str, pieces: Iterator[Any], steps: int, tokens: int, peer: float, cold: bool) -> None:
        before = engine.stats().experts
        from_disk = process.io_counters().read_bytes
        seconds = 0.0
        for _ in range(steps):
            if cold:
                drop_cached(path)
            start = time.perf_counter()
            next(pieces)
            seconds += time.perf_counter() - start
        pieces.close()
        stats = engine.stats().experts - before
        from_disk = process.io_counters().read_bytes - from_disk
        print(
            f"| {label} | {tokens / seconds:.2f} | {stats.hit_rate:.0%} | {stats.foreseen / max(1, stats.misses):.0%} "
            f"| {stats.bytes_read / tokens / 1e6:.1f} | {from_disk / tokens / 1e6:.1f} | {peer / 1e6:,.0f} "
            f"| {stats.bytes_read / seconds / peer:.2f} |",
            flush=True,
        )

    def decode(state: str, peer: float) -> None:
        for prefetch in (True, False):
            set_prefetch(stacks, prefetch)
            engine.runner.forget()
            seed = draw.randrange(2**31)
            if state == "warm":
                list(answer(seed))
            pieces = answer(seed)
            next(pieces), next(pieces)  # these record the steps anew
            label = f"Decode, {state}{'' if prefetch else ', no prefetch'}"
            row(label, pieces, arguments.decode, arguments.decode, peer, cold=state == "cold")

    print(f"{path.stat().st_size / 1e9:.1f} GB; steps of {engine.stepper.scheduler.policy.max_batch_tokens:,} tokens\n")
    print("| Work | Tokens/s | Hits | Misses foreseen | MB read a token | From disk | pread, MB/s | Ours / pread |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    drop_cached(path)
    cold_rate = pread_rate(path, sample)
    row(f"Prompt of {len(prompt):,}, cold", answer(0), 1, len(prompt), cold_rate, cold=True)
    decode("cold", cold_rate)
    pread_rate(path, sample)
    decode("warm", pread_rate(path, sample))
    budget = parse_size(arguments.memory, "memory")
    print(f"\nPeak resident memory: {peak() / 2**30:.2f} GiB of {budget / 2**30:.2f} GiB")
    return peak() < budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=GEOMETRY["num_hidden_layers"], help="fewer, for a quick look")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    parser.add_argument("--decode", type=int, default=32, help="tokens for each row")
    parser.add_argument("--memory", default="6GiB")
    parser.add_argument("--expert-cache", help="in place of what the budget leaves")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the model there, or use the one made before")
    arguments = parser.parse_args()
    config = GEOMETRY | {"num_hidden_layers": arguments.layers}
    # A child starts with its parent's peak, so the parent does none of the work. /tmp may be held in memory.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        made = folder / "config.json"
        if not any(folder.iterdir()):
            fresh.submit(write_model, folder, config).result()
        elif not made.exists() or json.loads(made.read_text()) != config:
            sys.exit(f"{folder} holds something else. Give --keep an empty folder.")
        sys.exit(0 if fresh.submit(measure, folder, arguments).result() else 1)


if __name__ == "__main__":
    main()
