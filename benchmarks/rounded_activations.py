"""What rounding activations to 8 bits costs: a file in bfloat16 against itself in float32, which rounds nothing.

The first row is the yardstick, in which only the pages are rounded. Steps have 16 tokens, since at that size every
instruction set with a byte dot product rounds for every integer scheme.

    python benchmarks/rounded_activations.py MODEL-F16.gguf MODEL-Q8_0.gguf MODEL-Q4_K_M.gguf
"""

import sys
from functools import partial
from pathlib import Path

import specloom
from specloom.parity.compare.loss import measure, windows_of


def main(paths: list[str]) -> None:
    for path in paths:
        exact = specloom.load(path, "float32", "cpu", "cpu")
        windows = windows_of(None, exact.tokenizer, len(exact.tokenizer), 256)
        rounding = partial(specloom.load, path, "bfloat16", "cpu", "cpu", max_batch_tokens=16)
        print(Path(path).name, measure(lambda model=exact: model, rounding, windows), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
