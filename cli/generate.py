"""specloom generate"""

import sys
import time
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from specloom.cli import options
from specloom.errors import RequestError


def sampling(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling (defaults come from the checkpoint)")


def scoring(help: str) -> Any:
    return Option(metavar="N", help=help, rich_help_panel="Log-probabilities")


@options.loads_a_model
def generate(
    model: options.ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message, or - to read standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    chat_template_kwargs: Annotated[str | None, Option(metavar="JSON", help="Variables of the template.")] = None,
    max_new_tokens: Annotated[int | None, sampling("Stop after this many tokens.")] = None,
    temperature: Annotated[float | None, sampling("0 is greedy.")] = None,
    top_k: Annotated[int | None, sampling("Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, sampling("Keep the likeliest tokens up to this total.")] = None,
    min_p: Annotated[float | None, sampling("Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, sampling("Above 1, discourages any token seen so far.")] = None,
    presence_penalty: Annotated[float | None, sampling("Taken once from a token of the answer.")] = None,
    frequency_penalty: Annotated[float | None, sampling("Taken for each use in the answer.")] = None,
    seed: Annotated[int | None, sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, sampling("End before this text. It may be repeated.")] = None,
    ignore_eos: Annotated[bool, sampling("Go on past end tokens.", "--ignore-eos")] = False,
    logprobs: Annotated[int | None, scoring("Report each new token's log-probability and N alternatives.")] = None,
    prompt_logprobs: Annotated[int | None, scoring("The same for the prompt's tokens.")] = None,
    json: Annotated[bool, Option("--json", help="Print the whole answer as JSON, once it is complete.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Stream an answer to standard output, and its speed to standard error."""
    from specloom.engine.jobs import Completion
    from specloom.engine.loading import prepare
    from specloom.engine.sampling import SamplingOptions

    settings = {name: value for name, value in locals().items() if name in SamplingOptions.model_fields}
    if chat_template_kwargs is not None:
        settings["chat_template_kwargs"] = options.parse_json(chat_template_kwargs, "--chat-template-kwargs")
    SamplingOptions().updated(settings)  # a bad option need not wait for the weights
    text = _standard_input() if prompt == "-" else prompt
    if not text:
        raise RequestError("the prompt is empty.")
    loaded, read_weights = prepare(model, **loading)
    if loaded.tokenizer is None:
        raise RequestError(f"{model} has no tokenizer, so it cannot take text.")
    chat = not raw and loaded.tokenizer.chat_template
    pieces = loaded.stream([{"role": "user", "content": text}] if chat else text, **settings)
    read_weights()
    times, kept = [time.perf_counter()], []
    for piece in pieces:
        kept.append(piece)
        times += [time.perf_counter()] * len(piece.token_ids)
        if not json:
            print(piece.text, end="", flush=True)
    done = Completion.of(kept)
    if json:
        options.print_json(asdict(done))
    else:
        print(flush=True)
        for entry in filter(None, [*(done.prompt_logprobs or ()), *(done.logprobs or ())]):
            scores = [(entry.token_id, entry.logprob), *entry.top.items()]
            own, *top = (f"{loaded.tokenizer.decode([token])!r} {score:.3f}" for token, score in scores)
            print(f"{own:<24}  {', '.join(top)}".rstrip(), file=sys.stderr)
    figures = [f"{len(times) - 1} tokens"]
    if len(times) > 2:
        figures += [
            f"first after {times[1] - times[0]:.2f} s",
            f"then {(len(times) - 2) / (times[-1] - times[1]):.1f} a second",
        ]
    print(f"{', '.join(figures)} ({loaded.model_type}, {loaded.backend} backend)", file=sys.stderr)


def _standard_input() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise RequestError(f"standard input is not {sys.stdin.encoding} text.") from None
