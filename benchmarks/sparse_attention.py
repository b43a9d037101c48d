"""Decoding with an indexer at 16,384 tokens of context, against transformers, in bfloat16.

The model has DeepSeek V3.2's sizes, cut to its first two layers. transformers cannot prefill so long a prompt in the
memory of a small machine. So both sides get a cache of random values, and time a bare forward of one token, in turns.

    python benchmarks/sparse_attention.py
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

import torch
from cpu_kernels import seconds
from engines import Transformers
from geometries import save_sizes

import specloom
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.runner import Runner
from specloom.engine.model import loaded_of
from specloom.kernels.batch import PAGE_SIZE, Bounds, Span

SIZES = {"model_type": "deepseek_v32", "num_hidden_layers": 2}  # the config's defaults are the published sizes
SEED_TOKENS = 7  # no other axis of transformers' cache has this length


def our_step(folder: Path, context: int, room: int) -> Callable[[], object]:
    loaded = loaded_of(specloom.load(folder, device="cpu", backend="cpu", max_context=room))
    (decoder,) = loaded.stacks
    pages = room // PAGE_SIZE
    bounds = Bounds(decoder.vocabulary, room, {None: pages}, 1)
    for tensor in KVCache([decoder], bounds, torch.bfloat16, torch.device("cpu")).paged[None]:
        tensor.normal_()
    runner = Runner(decoder, loaded.placement, bounds)
    spans = (Span([position], position, position + 1, {None: range(pages)}) for position in count(context))
    return lambda: runner.run([next(spans)])


def their_step(folder: Path, context: int) -> Callable[[], object]:
    model = Transformers(folder).model.requires_grad_(False)
    cache = model(torch.arange(SEED_TOKENS)[None], use_cache=True).past_key_values
    for layer in cache.layers:
        for name, value in list(vars(layer).items()):
            if isinstance(value, torch.Tensor) and SEED_TOKENS in value.shape:
                shape = [context if size == SEED_TOKENS else size for size in value.shape]
                setattr(layer, name, torch.randn(shape, dtype=value.dtype))
    assert cache.get_seq_length() == context
    return lambda: model(torch.tensor([[cache.get_seq_length()]]), past_key_values=cache, use_cache=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=16_384)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_sizes(SIZES, folder)
        steps = [our_step(folder, arguments.context, 2 * arguments.context), their_step(folder, arguments.context)]
        times = [[seconds(step) for step in steps] for _ in range(1 + arguments.repeats)][1:]
    ours, theirs = (1 / median(each) for each in zip(*times, strict=True))
    print(f"Tokens a second: {ours:.2f} / {theirs:.2f} = {median(b / a for a, b in times):.2f}")


if __name__ == "__main__":
    main()
