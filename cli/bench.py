"""specloom bench"""

from typing import Annotated

from typer import Option

from specloom.cli import options
from specloom.errors import RequestError

DECODE_PROMPT = 32  # tokens


def bench(
    model: options.ModelArgument,
    input_len: Annotated[int, Option(min=1, help="Tokens in the prefill.")] = 512,
    output_len: Annotated[int, Option(min=1, help="Tokens to decode.")] = 32,
    repeats: Annotated[int, Option(min=1, help="Runs, of which the median is reported.")] = 3,
    json: options.Json = False,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    spec: options.Spec = None,
    revision: options.Revision = None,
    overrides: options.Overrides = None,
    max_batch_tokens: options.MaxBatchTokens = None,
) -> None:
    """Tokens a second for prefill and decode, on random prompts."""
    import torch

    from specloom.engine.loading import prepare
    from specloom.engine.speed import Stopwatch, median_of

    loaded, read_weights = prepare(
        model,
        dtype,
        device,
        backend,
        spec,
        revision=revision,
        config_overrides=options.assignments(overrides),
        max_batch_tokens=max_batch_tokens,
    )
    bounds = loaded._engine.runner.bounds
    if max(input_len, DECODE_PROMPT + output_len) >= bounds.positions:
        raise RequestError(f"the context is {bounds.positions:,} tokens. Lower --input-len or --output-len.")
    read_weights()
    watch = Stopwatch(
        lambda prompts, count: loaded.generate_batch(prompts, count, 0, ignore_eos=True), bounds.vocabulary
    )
    watch.seconds(1, DECODE_PROMPT, 2)  # warms up
    prefill = median_of(repeats, lambda: watch.prefill(input_len))
    decode = median_of(repeats, lambda: watch.decode(output_len, DECODE_PROMPT))
    setup = {"model_type": loaded.model_type, "backend": loaded.backend, "threads": torch.get_num_threads()}
    if json:
        options.print_json({**setup, "prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode})
        return
    rates = [("prefill", f"{prefill:,.1f} tokens a second"), ("decode", f"{decode:,.1f} tokens a second")]
    options.print_rows([*((name.replace("_", " "), value) for name, value in setup.items()), *rates])
