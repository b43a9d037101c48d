"""specloom generate"""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from specloom.cli import options
from specloom.cli.answers import Display, samples
from specloom.cli.options import flag
from specloom.errors import RequestError

if TYPE_CHECKING:
    from specloom.engine.jobs import Completion

_TOOLS = "Tools and JSON"
_LOGPROBS = "Log-probabilities"


@options.loads_a_model
@samples
def generate(
    model: options.ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="Give the user's message, or - to read standard input.")],
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="Put this image before PROMPT. This flag may be repeated.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    messages: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Put these messages before PROMPT. /save in a chat writes them.")
    ] = None,
    json_schema: Annotated[str | None, flag(_TOOLS, "JSON|FILE", "Answer with JSON that fits this schema.")] = None,
    regex: Annotated[str | None, flag(_TOOLS, "PATTERN", "Answer with text that fits this regular expression.")] = None,
    tools: Annotated[str | None, flag(_TOOLS, "JSON|FILE", "Offer this list of tools, in OpenAI's form.")] = None,
    tool_choice: Annotated[str | None, flag(_TOOLS, "CHOICE", "Pass auto, none, required or a tool's name.")] = None,
    parallel_tool_calls: Annotated[bool, flag(_TOOLS, None, "Allow at most one tool call in an answer.")] = True,
    tool_format: Annotated[
        str | None, flag(_TOOLS, "FORMAT", "Read tool calls in this chat format, such as json or xml.")
    ] = None,
    logprobs: Annotated[
        int | None, flag(_LOGPROBS, "N", "Report each new token's log-probability, and N alternatives.")
    ] = None,
    prompt_logprobs: Annotated[int | None, flag(_LOGPROBS, "N", "Report the same for the prompt's tokens.")] = None,
    json: Annotated[bool, Option("--json", help="Print the whole answer as JSON, once it is complete.")] = False,
    *,
    sampling: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Answer one prompt.

    The answer goes to standard output. Thinking and speed go to standard error.
    """
    from specloom.engine.jobs import Completion
    from specloom.engine.loader import prepare
    from specloom.engine.model import engine_of
    from specloom.engine.sampling.sampler import SamplingOptions
    from specloom.engine.vision.pictures import read_file

    settings: dict[str, Any] = sampling | {
        "json_schema": _document(json_schema, "--json-schema"),
        "regex": regex,
        "tools": _document(tools, "--tools"),
        "tool_choice": _choice(tool_choice),
        "parallel_tool_calls": parallel_tool_calls,
        "tool_format": tool_format,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
    }
    SamplingOptions().updated(settings)  # a bad option need not wait for the weights
    earlier = _earlier_messages(messages, raw)
    text = _standard_input() if prompt == "-" else prompt
    if not text:
        raise RequestError("the prompt is empty.")
    if image and raw:
        raise RequestError("--image needs the chat template, so it cannot take --raw.")
    images = [{"type": "image", "image": read_file(path)} for path in image or ()]
    loaded, read_weights = prepare(model, **loading)
    if loaded.tokenizer is None:
        raise RequestError(f"{model} has no tokenizer, so it cannot take text.")
    if earlier or images or (loaded.tokenizer.chat_template and not raw):
        content = [*images, {"type": "text", "text": text}] if images else text
        pieces = loaded.stream([*earlier, {"role": "user", "content": content}], **settings)
    else:
        pieces = loaded.stream(text, **settings)
    read_weights()
    display = Display(exact=True, silent=json)
    for piece in pieces:
        display.add(piece)
    display.end()
    done = Completion.of(display.pieces)
    if json:
        options.print_json(asdict(done))
    else:
        _print_logprobs(done, loaded.tokenizer)
    print(f"{display.speed()} ({loaded.model_type}, {loaded.backend} backend)", file=sys.stderr)
    stats = engine_of(loaded).stats()
    decode_steps = len(done.token_ids) - 1
    if stats.experts and stats.experts_after_prefill and decode_steps > 0:
        print((stats.experts - stats.experts_after_prefill).describe(decode_steps), file=sys.stderr)


def _print_logprobs(done: "Completion", tokenizer: Any) -> None:
    def scored(token: int, logprob: float) -> str:
        return f"{tokenizer.decode([token])!r} {logprob:.3f}"

    entries = [*(done.prompt_logprobs or ()), *(done.logprobs or ())]
    for entry in filter(None, entries):  # the prompt's first token has none
        chosen = scored(entry.token_id, entry.logprob)
        alternatives = ", ".join(scored(token, logprob) for token, logprob in entry.top.items())
        print(f"{chosen:<24}  {alternatives}".rstrip(), file=sys.stderr)


def _earlier_messages(value: str | None, raw: bool) -> list[Any]:
    if value is None:
        return []
    if raw:
        raise RequestError("--messages needs the chat template, so it cannot take --raw.")
    messages = _document(value, "--messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RequestError('--messages takes a list of messages, as in [{"role": "system", "content": "Be brief."}].')
    return messages


def _document(value: str | None, name: str) -> Any:
    from specloom.weights.text_files import MAX_JSON_BYTES, read_text, user_path

    if value is None:
        return None
    if value.lstrip().startswith(("{", "[")):
        return options.parse_json(value, name)
    return options.parse_json(read_text(user_path(value), MAX_JSON_BYTES, RequestError), name)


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
