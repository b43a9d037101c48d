"""specloom generate"""

import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from specloom.cli import options
from specloom.cli.answers import Display, samples
from specloom.errors import RequestError


def scoring(help: str) -> Any:
    return Option(metavar="N", help=help, rich_help_panel="Log-probabilities")


def structure(help: str, metavar: str | None = None) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Tools and JSON")


@options.loads_a_model
@samples
def generate(
    model: options.ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message, or - to read standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    json_schema: Annotated[str | None, structure("Answer with JSON that fits this schema.", "JSON|FILE")] = None,
    tools: Annotated[str | None, structure("A list of tools, in OpenAI's form.", "JSON|FILE")] = None,
    tool_choice: Annotated[str | None, structure("auto, none, required, or the name of a tool.")] = None,
    parallel_tool_calls: Annotated[bool, structure("Allow several calls in one answer.")] = True,
    tool_format: Annotated[str | None, structure("json or xml, in place of the form that the spec names.")] = None,
    logprobs: Annotated[int | None, scoring("Report each new token's log-probability and N alternatives.")] = None,
    prompt_logprobs: Annotated[int | None, scoring("The same for the prompt's tokens.")] = None,
    json: Annotated[bool, Option("--json", help="Print the whole answer as JSON, once it is complete.")] = False,
    *,
    sampling: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Stream an answer to standard output, and its thinking and speed to standard error."""
    from specloom.engine.jobs import Completion
    from specloom.engine.loader import prepare
    from specloom.engine.sampling.sampler import SamplingOptions

    settings = sampling | {name: value for name, value in locals().items() if name in SamplingOptions.model_fields}
    settings |= {"json_schema": _document(json_schema, "--json-schema"), "tools": _document(tools, "--tools")}
    settings["tool_choice"] = _choice(tool_choice)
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
    display = Display(exact=True, silent=json)
    runner = loaded._engine.runner
    prefill = None
    for piece in pieces:
        display.add(piece)
        prefill = prefill or runner.expert_stats
    display.end()
    done = Completion.of(display.pieces)
    if json:
        options.print_json(asdict(done))
    else:
        for entry in filter(None, [*(done.prompt_logprobs or ()), *(done.logprobs or ())]):
            scores = [(entry.token_id, entry.logprob), *entry.top.items()]
            own, *top = (f"{loaded.tokenizer.decode([token])!r} {score:.3f}" for token, score in scores)
            print(f"{own:<24}  {', '.join(top)}".rstrip(), file=sys.stderr)
    print(f"{display.figures()} ({loaded.model_type}, {loaded.backend} backend)", file=sys.stderr)
    if prefill and (experts := runner.expert_stats) and len(done.token_ids) > 1:
        print((experts - prefill).describe(len(done.token_ids) - 1), file=sys.stderr)


def _document(value: str | None, flag: str) -> Any:
    from specloom.weights.text_files import MAX_JSON_BYTES, read_text, user_path

    if value is None:
        return None
    inline = value.lstrip().startswith(("{", "["))
    return options.parse_json(value if inline else read_text(user_path(value), MAX_JSON_BYTES, RequestError), flag)


def _choice(value: str | None) -> Any:
    if value is None or value in ("auto", "none", "required"):
        return value
    if value.lstrip().startswith("{"):
        return options.parse_json(value, "--tool-choice")
    return {"type": "function", "function": {"name": value}}


def _standard_input() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise RequestError(f"standard input is not {sys.stdin.encoding} text.") from None
