"""What sampling and new prompt lengths cost: throughput as a share of greedy at one shape, in alternating turns.

    python benchmarks/host_costs.py MODEL

Random weights give flat logits, which is the worst case for top-p.
"""

import argparse
import random
import time
from collections.abc import Callable
from statistics import median

import specloom

SAMPLINGS = {
    "temperature 1": {"temperature": 1.0},
    "top-k 20 and top-p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "top-p 0.9 and a presence penalty": {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.5},
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = specloom.load(arguments.model)
    vocabulary = range(model([[0]]).logits.shape[-1])
    draw = random.Random(0)

    def run(lengths: list[int], count: int, **options: float) -> float:
        prompts = [draw.choices(vocabulary, k=length) for length in lengths]
        return seconds(lambda: model.generate_batch(prompts, count, **{"temperature": 0, **options}, ignore_eos=True))

    print("| Workload | Share of greedy at one shape |\n| --- | --- |")
    for sequences in (1, 16):
        lengths = [2] * sequences  # short prompts, so that nearly all of the time is decoding
        run(lengths, 2)
        for name, options in SAMPLINGS.items():
            turns = (
                run(lengths, arguments.tokens) / run(lengths, arguments.tokens, **options)
                for _ in range(arguments.repeats)
            )
            print(f"| Batch of {sequences}, {name} | {median(turns):.2f} |", flush=True)
    # The second prompt of a pair has the length that the first was the first to have.
    pairs = [(run([length], 1), run([length], 1)) for length in range(10, 31)]
    print(f"| Prompts of about 20 tokens, each of a new length | {median(old / new for new, old in pairs):.2f} |")


if __name__ == "__main__":
    main()
