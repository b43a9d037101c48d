"""Prefill and decode in bfloat16 on a GPU, beside transformers, vLLM where it is installed, and the bandwidth limit.

Each engine has a process to itself, so that one copy of the weights is enough to fit. The weights are random.
specloom also runs with them quantised, against the limit that their own size sets.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import transformers
from geometries import GEOMETRIES

import specloom
from specloom.engine.execute.placement import table_bytes
from specloom.engine.model import loaded_of
from specloom.tools.bench import Generate, Stopwatch, median_of
from specloom.weights import transfer
from specloom.weights.quantize import rounding

DENSE: dict[str, dict[str, Any]] = {
    "qwen3-8b": GEOMETRIES["qwen3-0.6b"]
    | {
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
    "qwen3-0.6b": GEOMETRIES["qwen3-0.6b"],
}
CONTEXT = 2048
PLANS = ["int4", "int8", "fp8", "nvfp4"]
WORKLOADS: dict[str, Callable[[Stopwatch, int], float]] = {
    "prefill": lambda watch, _: watch.prefill(512),
    "decode": lambda watch, tokens: watch.decode(tokens),
    "batch 16": lambda watch, tokens: watch.decode(tokens, sequences=16),
    "sampled 16": lambda watch, tokens: sampling(watch).decode(tokens, sequences=16),
}
SAMPLING = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1}  # all three engines have these names


def sampling(watch: Stopwatch) -> Stopwatch:
    return Stopwatch(partial(watch.generate, **SAMPLING), watch.vocabulary, seed=random.randrange(2**31))


def on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_weights(config: Any, device: str) -> dict[str, torch.Tensor]:
    """The matrices are overlapping views of one pool, which takes no more room than the largest."""
    shapes = {name: parameter.shape for name, parameter in on_meta(config).named_parameters()}
    torch.manual_seed(0)
    size = max(shape.numel() for shape in shapes.values()) + len(shapes)
    pool = torch.empty(size, dtype=torch.bfloat16, device=device).uniform_(-0.035, 0.035)
    return {
        name: pool[index : index + shape.numel()].view(shape) if len(shape) > 1 else pool.new_ones(shape)
        for index, (name, shape) in enumerate(shapes.items())
    }


def round_a_few(values: torch.Tensor, scheme: Any, name: str = "") -> torch.Tensor:
    """Rounding every row would take the CPU longer than all the rest, and speed does not depend on the values."""
    few = rounding.quantize(values[:3], scheme).to(values.device)
    return few[torch.arange(len(values), device=values.device) % len(few)]


def load_specloom(config: Any, device: str, **options: Any) -> Generate:
    options |= {"config": config.to_dict(), "max_context": CONTEXT}
    backend = "auto" if device == "cpu" else "triton"
    with mock.patch.object(transfer, "quantize", round_a_few):
        model = specloom.load(random_weights(config, device), "bfloat16", device, backend, **options)
    return partial(model.generate_batch, temperature=0, ignore_eos=True)


def load_transformers(config: Any, device: str) -> Generate:
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.load_state_dict(random_weights(config, device), strict=False)  # a tied head has no tensor

    def generate(prompts: list[list[int]], count: int, **options: float) -> None:
        ids = torch.tensor(prompts, device=device)
        chosen = {"do_sample": True, "top_k": 0, **options} if options else {"do_sample": False}
        with torch.inference_mode():
            done = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **chosen)
        if done.cpu().shape[1] != ids.shape[1] + count:
            raise RuntimeError("transformers stopped early, which would flatter it")

    return generate


def load_vllm(config: Any, device: str) -> Generate:
    import vllm

    folder = tempfile.TemporaryDirectory()
    config.architectures = [type(on_meta(config)).__name__]
    config.save_pretrained(folder.name)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": CONTEXT, "max_num_seqs": 16}
    engine = vllm.LLM(folder.name, dtype="bfloat16", **options)

    def generate(prompts: list[list[int]], count: int, kept: object = folder, **options: float) -> None:
        chosen = vllm.SamplingParams(
            **{"temperature": 0, **options}, max_tokens=count, ignore_eos=True, detokenize=False
        )
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], chosen, use_tqdm=False)

    return generate


ENGINES: dict[str, Callable[[Any, str], Generate]] = {
    "specloom": load_specloom,
    "transformers": load_transformers,
    "specloom without graphs": partial(load_specloom, cuda_graphs=False),
    "vLLM": load_vllm,
    **{f"specloom {plan}": partial(load_specloom, quantize=plan) for plan in PLANS},
}


def bandwidth(device: str) -> float:
    """Bytes a second, by the faster of a sum and a product over 1 GiB, which no cache holds."""
    matrix = torch.ones(2**16, 2**13, dtype=torch.bfloat16, device=device)
    repeats = 20 if matrix.is_cuda else 1

    def rate(read: Callable[[], torch.Tensor]) -> float:
        start = time.perf_counter()
        results = [read() for _ in range(repeats)]
        results[-1].cpu()  # waits for the device
        return repeats * matrix.nbytes / (time.perf_counter() - start)

    return max(rate(read) for read in [matrix.view(torch.float32).sum, lambda: matrix @ matrix[0]] * 3)


def bytes_per_token(config: Any, plan: str | None = None) -> int:
    """Every weight but the embedding table, of which a token reads one row."""
    decoder = loaded_of(specloom.from_config(config.to_dict(), dtype="bfloat16", quantize=plan)).stacks[0]
    table = 0 if config.tie_word_embeddings else table_bytes(decoder, torch.bfloat16)
    return decoder.weights.nbytes(torch.bfloat16) - table


def measure(arguments: argparse.Namespace, config: Any) -> dict[str, float]:
    watch = Stopwatch(ENGINES[arguments.engine](config, arguments.device), config.vocab_size)
    rates = {}
    for name, workload in WORKLOADS.items():
        workload(watch, arguments.decode)  # compiles, checks and captures
        rates[name] = median_of(arguments.repeats, lambda workload=workload: workload(watch, arguments.decode))
    return rates


def compare(arguments: argparse.Namespace, config: Any) -> None:
    speed = bandwidth(arguments.device)
    torch.cuda.empty_cache()
    limit = speed / bytes_per_token(config)
    rates = {}
    print(f"Tokens a second: {arguments.geometry}, {config.num_hidden_layers} layers, bfloat16, {arguments.device}.")
    print(f"Memory is read at {speed / 1e9:,.0f} GB/s, which limits unquantised decode to {limit:,.1f}.\n")
    print(
        "| Engine |", " | ".join(WORKLOADS), "| Decode, of the limit |\n|" + " --- |" * (len(WORKLOADS) + 2), flush=True
    )
    for engine in ENGINES:
        plan = next((plan for plan in PLANS if engine == f"specloom {plan}"), None)
        if (engine == "vLLM" and find_spec("vllm") is None) or plan not in (None, *arguments.quantize):
            continue
        done = subprocess.run([sys.executable, *sys.argv, "--engine", engine], capture_output=True, text=True)
        if done.returncode:
            print(f"| {engine} | failed |", flush=True)
            print(done.stderr[-3000:], file=sys.stderr, flush=True)
            continue
        rates[engine] = own = json.loads(
            next(line for line in done.stdout.splitlines() if line.startswith('{"prefill'))
        )
        cells = " | ".join(f"{rate:,.1f}" for rate in own.values())
        print(f"| {engine} | {cells} | {own['decode'] * bytes_per_token(config, plan) / speed:.0%} |", flush=True)
    if not {"specloom", "transformers", *(f"specloom {plan}" for plan in arguments.quantize)} <= rates.keys():
        sys.exit(1)
    ours = rates["specloom"]["decode"]
    theirs = rates["transformers"]["decode"]
    print(f"\nDecode is {ours / theirs:.2f} times transformers (target 3) and {ours / limit:.0%} of the limit (70%).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--geometry", choices=DENSE, default="qwen3-8b")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers, for a smaller GPU")
    parser.add_argument("--decode", type=int, default=32, help="tokens, after a prompt of 32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quantize", nargs="*", choices=PLANS, default=PLANS[:2], help="formats to measure too")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--engine", choices=ENGINES, help="measure this one alone, and print JSON")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    transformers.logging.set_verbosity_error()
    sizes = DENSE[arguments.geometry] | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
    config = transformers.AutoConfig.for_model(**sizes)
    if arguments.engine:
        print(json.dumps(measure(arguments, config)))
    else:
        compare(arguments, config)


if __name__ == "__main__":
    main()
