"""The engine on a trained model and real text: speculation by look-up, and the accuracy of int8 pages."""

import argparse
import math
import statistics
import time
from pathlib import Path

import torch

import specloom
from specloom.engine.model import engine_of

PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done every evening for thirty years. He trimmed "
    "the wick, polished the great lens and wrote the state of the weather in his book. Far below, the fishing boats "
    "were coming home one by one, and he counted them as they passed the rocks. When the last was safely inside the "
    "harbour, he made a pot of tea and sat down to wait for the morning."
)
PROMPTS = {
    "repeats": f"{PASSAGE}\n\n{PASSAGE}\n\nThe lighthouse",
    "does not repeat": [{"role": "user", "content": "Explain why the sky is blue, and why sunsets are red."}],
}


def speculation(model: specloom.Model, arguments: argparse.Namespace) -> None:
    """Decoding alone is timed: from the first token to the last."""
    guessing = specloom.load(model, speculate=arguments.speculate)

    def rate(engine: specloom.Model, prompt: object) -> float:
        pieces = engine.stream(prompt, arguments.tokens, 0, ignore_eos=True)
        next(pieces)
        start = time.perf_counter()
        return len(list(pieces)) / (time.perf_counter() - start)

    print("| Text | Plain, tokens/s | Speculating | Ratio | Guesses accepted |\n| --- | --- | --- | --- | --- |")
    for name, prompt in PROMPTS.items():
        counts = engine_of(guessing).stepper.counts
        counts.guessed = counts.accepted = 0
        turns = [(rate(model, prompt), rate(guessing, prompt)) for _ in range(arguments.repeats + 1)][1:]
        plain, fast = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(b / a for a, b in turns)
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        accepted = " of ".join(str(count // (arguments.repeats + 1)) for count in (counts.accepted, counts.guessed))
        print(f"| {name} | {plain:.1f} | {fast:.1f} | {ratio} | {accepted} |", flush=True)


def int8_pages(model: specloom.Model, arguments: argparse.Namespace) -> None:
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text()
    ids = torch.tensor([model.tokenizer.encode(" ".join(text.split()))[:1024]])
    engines = {"auto": model, "int8": specloom.load(model, kv_dtype="int8")}
    scores = {name: engine(ids).logits[0, :-1].log_softmax(1) for name, engine in engines.items()}
    for name, own in scores.items():
        page = sum(
            tensor[0].nbytes for tensors in engine_of(engines[name]).stepper.cache.paged.values() for tensor in tensors
        )
        perplexity = math.exp(-own.gather(1, ids[0, 1:, None]).mean())
        print(f"kv_dtype {name}: {page:,} bytes a page, perplexity {perplexity:.3f} on {ids.shape[1]:,} tokens")
    divergence = (scores["auto"].exp() * (scores["auto"] - scores["int8"])).sum(1).mean()
    agreement = (scores["auto"].argmax(1) == scores["int8"].argmax(1)).float().mean()
    print(f"Mean KL divergence {divergence:.5f} nats; the likeliest token is the same at {agreement:.1%} of positions")


def main() -> None:
    parts = {"speculation": speculation, "int8": int8_pages}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=80, help="of each answer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model = specloom.load(arguments.model, device="cpu")
    print(f"{model!r}, {arguments.threads} threads\n", flush=True)
    parts[arguments.part](model, arguments)


if __name__ == "__main__":
    main()
