"""specloom bench"""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from specloom.cli import options
from specloom.cli.options import flag
from specloom.errors import RequestError

DECODE_PROMPT = 32  # tokens
MAX_CONCURRENCY = 4096

_WORKLOAD = "Workload"
_COLUMNS = {
    "concurrency": ("concurrency", "{:,}"),
    "output_tokens_per_second": ("output tokens/s", "{:,.1f}"),
    "total_tokens_per_second": ("all tokens/s", "{:,.1f}"),
    "first_token_ms": ("first token ms", "{:,.1f}"),
    "first_token_ms_p99": ("p99", "{:,.1f}"),
    "between_tokens_ms": ("between tokens ms", "{:,.1f}"),
    "between_tokens_ms_p99": ("p99", "{:,.1f}"),
    "request_ms": ("request ms", "{:,.1f}"),
}


@options.loads_a_model
def bench(
    model: options.ModelArgument,
    concurrency: Annotated[
        str, flag(_WORKLOAD, "N,N,...", "Run N requests at once, with a row for each N. 1,2,...,256 doubles up to 256.")
    ] = "1",
    input_len: Annotated[int, flag(_WORKLOAD, "N", "Put N tokens in each prompt.", min=1)] = 512,
    output_len: Annotated[int, flag(_WORKLOAD, "N", "Generate N tokens for each prompt.", min=1)] = 32,
    repeats: Annotated[int, flag(_WORKLOAD, "N", "Report the median of N runs.", min=1)] = 3,
    profile: Annotated[bool, Option("--profile", help="Report the time of each operation in a step instead.")] = False,
    json: options.Json = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Measure throughput and latency on random prompts."""
    from specloom.cli.profiles import print_profiles, setup_rows
    from specloom.engine.loader import prepare
    from specloom.engine.model import engine_of, inputs_of
    from specloom.kernels.cpu.threads import thread_count
    from specloom.tools.bench import Stopwatch, median_of, under_load

    levels = _levels(concurrency)
    if profile and (loading.get("tensor_parallel") or 1) > 1:
        raise RequestError("--profile times the steps of one process, so it cannot take --tensor-parallel.")
    loaded, read_weights = prepare(model, **loading)
    bounds = engine_of(loaded).runner.bounds
    longest = inputs_of(loaded).context
    if max(input_len, DECODE_PROMPT + 1) + output_len > longest:
        limit = "the context is" if longest == bounds.positions else "the memory budget holds"
        raise RequestError(f"{limit} {longest:,} tokens. Lower --input-len or --output-len.")
    read_weights()
    watch = Stopwatch(
        lambda prompts, count: loaded.generate_batch(prompts, count, 0, ignore_eos=True), bounds.vocabulary
    )
    watch.seconds(1, DECODE_PROMPT, 2)  # warms up
    setup = {"model_type": loaded.model_type, "backend": loaded.backend, "threads": thread_count()}
    if profile:
        steps = {"prefill": watch.prompts(1, input_len)}
        steps |= {f"decode of {level}": watch.prompts(level, input_len) for level in levels}
        print_profiles(loaded, steps, repeats, setup, json)
        return
    prefill = median_of(repeats, lambda: watch.prefill(input_len))
    decode = median_of(repeats, lambda: watch.decode(output_len, DECODE_PROMPT))
    experts = engine_of(loaded).stats().experts
    rows = (
        asdict(under_load(loaded, [watch.prompts(level, input_len) for _ in range(repeats)], output_len))
        for level in levels
    )
    if json:
        rates = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        cache = {"expert_hit_rate": experts.hit_rate, "expert_bytes_read": experts.bytes_read} if experts else {}
        options.print_json({**setup, **rates, **cache, "levels": list(rows)})
        return
    alone = [("prefill", f"{prefill:,.1f} tokens a second"), ("decode", f"{decode:,.1f} tokens a second")]
    if experts:
        alone.append(("expert cache", f"{experts.hit_rate:.0%} hits"))
    options.print_rows([*setup_rows(setup), *alone])
    _print_table(rows)


def _print_table(rows: Iterable[dict[str, Any]]) -> None:
    """Each row appears as soon as it is measured."""
    print("\n" + "  ".join(title.rjust(9) for title, _ in _COLUMNS.values()), flush=True)
    for row in rows:
        cells = (form.format(row[key]).rjust(max(9, len(title))) for key, (title, form) in _COLUMNS.items())
        print("  ".join(cells), flush=True)


def _levels(text: str) -> list[int]:
    """An ellipsis doubles the number before it until the one after it."""
    levels: list[int] = []
    words = [word.strip() for word in text.split(",")]
    for before, word in zip(["", *words], words, strict=False):
        if word == "..." and levels and words[-1] != word:
            continue
        is_number = word.isascii() and word.isdigit() and len(word) < 9
        if not (is_number and 1 <= int(word) <= MAX_CONCURRENCY):
            raise RequestError(f'--concurrency takes numbers from 1 to {MAX_CONCURRENCY}, as in 1,4,16, not "{text}".')
        while before == "..." and 2 * levels[-1] < int(word):
            levels.append(2 * levels[-1])
        levels.append(int(word))
    return levels
