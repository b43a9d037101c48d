"""The engine at a published geometry, with random weights: prefix reuse, batching, and memory against context.

Each figure is a ratio between measurements that take turns in one process.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import psutil
import torch
from geometries import GEOMETRIES

import specloom
from specloom.engine.execute.placement import in_units
from specloom.engine.model import engine_of, inputs_of
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.kernels.batch import PAGE_SIZE
from specloom.tools.bench import Stopwatch

ANSWER, FOLLOW_UP = 8, 32  # tokens


def first_token(model: specloom.Model, prompt: list[int]) -> tuple[float, int, list[int]]:
    """Seconds until it, the tokens that were cached, and the whole answer."""
    start = time.perf_counter()
    pieces = model.stream(prompt, ANSWER, 0, ignore_eos=True)
    first = next(pieces)
    seconds = time.perf_counter() - start
    return seconds, first.cached_tokens, [token for piece in (first, *pieces) for token in piece.token_ids]


def second_turn(model: specloom.Model, watch: Stopwatch, arguments: argparse.Namespace) -> None:
    """The cold time is the first turn's, whose prompt is the shorter of the two."""
    for _ in range(arguments.repeats):
        (prompt,) = watch.prompts(1, arguments.prompt)
        (follow_up,) = watch.prompts(1, FOLLOW_UP)
        cold, _, answer = first_token(model, prompt)
        warm, cached, _ = first_token(model, prompt + answer + follow_up)
        print(
            f"First token: cold {cold:.2f} s; second turn, with {cached:,} tokens cached and {FOLLOW_UP + 1} new, "
            f"{warm:.3f} s: {cold / warm:.1f} times sooner",
            flush=True,
        )


def batching(model: specloom.Model, watch: Stopwatch, arguments: argparse.Namespace) -> None:
    def rate(sequences: int) -> float:
        """Timed from when every sequence has its second token."""
        engine = engine_of(model)
        options = SamplingOptions(ignore_eos=True, temperature=0)
        jobs = [inputs_of(model).generation(prompt, options) for prompt in watch.prompts(sequences, 32)]
        with engine.held() as step, engine.running(jobs):
            while any(len(job.pieces) < 2 and not job.done for job in jobs):
                step()
            before = engine.stats().generated
            start = time.perf_counter()
            for _ in range(32):
                step()
            return (engine.stats().generated - before) / (time.perf_counter() - start)

    turns = [(rate(1), rate(arguments.batch)) for _ in range(arguments.repeats)]
    one, many = map(statistics.median, zip(*turns, strict=True))
    ratios = sorted(b / a for a, b in turns)
    print(
        f"Decode, tokens a second: one sequence {one:.1f}, {arguments.batch} sequences {many:.1f}: "
        f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def memory(model: specloom.Model, watch: Stopwatch, arguments: argparse.Namespace) -> None:
    """Each context gets a fresh engine, whose steps are of one size."""
    short = arguments.context
    process = psutil.Process()
    grown = []
    engines = [specloom.load(model, max_batch_tokens=short // 2) for _ in range(3)]
    for engine, tokens in zip(engines, (short, short, 10 * short), strict=True):  # the first warms the process up
        before = process.memory_info().rss
        engine.generate(watch.prompts(1, tokens)[0], ANSWER, 0, ignore_eos=True)
        grown.append(process.memory_info().rss - before)
    pages = sum(array.data[0].nbytes for array, _ in engine_of(model).runner.decoder.cache_layout.pages)
    expected = pages // PAGE_SIZE * 9 * short
    print(
        f"Resident memory: {in_units(grown[1])} for {short:,} tokens, {in_units(grown[2])} for {10 * short:,}. "
        f"The growth is {(grown[2] - grown[1]) / expected:.2f} times the further pages' {in_units(expected)}",
        flush=True,
    )


PARTS: dict[str, Callable[[specloom.Model, Stopwatch, argparse.Namespace], None]] = {
    "second-turn": second_turn,
    "batching": batching,
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--geometry", choices=GEOMETRIES, default="qwen3.5-0.8b")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers, for a quick look")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens of the first turn")
    parser.add_argument("--batch", type=int, default=16, help="sequences")
    parser.add_argument("--context", type=int, default=512, help="tokens of the shorter context")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    config = GEOMETRIES[arguments.geometry] | {"max_position_embeddings": 262_144}
    config |= {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model = specloom.from_config(config, "cpu", dtype="bfloat16")
    watch = Stopwatch(lambda prompts, count: model.generate_batch(prompts, count, 0), config["vocab_size"])
    watch.seconds(1, 32, 2)
    print(f"{arguments.geometry} in bfloat16, {model.backend} backend, {arguments.threads} threads", flush=True)
    PARTS[arguments.part](model, watch, arguments)


if __name__ == "__main__":
    main()
