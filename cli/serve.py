"""specloom serve"""

import logging
import os
from typing import Annotated, Any

from typer import Option

from specloom.cli import options

KEY_VARIABLE = "SPECLOOM_API_KEY"


def limit(help: str, metavar: str, min: int | None = None) -> Any:
    return Option(help=help, metavar=metavar, min=min, rich_help_panel="Limits")


@options.loads_a_model
def serve(
    model: options.ModelArgument,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help=f"Required on every route but /health. Or set {KEY_VARIABLE}.")
    ] = None,
    served_name: Annotated[str | None, Option(metavar="NAME", help="The model's id, in place of MODEL.")] = None,
    tool_format: Annotated[str | None, Option(help="json or xml, in place of the spec's form of tool call.")] = None,
    log_requests: Annotated[bool, Option("--log-requests", help="Print a line for each request.")] = False,
    max_queue: Annotated[int, limit("Sequences that may run or wait. Past it, a request gets 429.", "N", 1)] = 1024,
    max_body: Annotated[str, limit("Past it, a request gets 413.", "SIZE")] = "8MiB",
    client_timeout: Annotated[float, limit("A client that stalls for so long is dropped.", "SECONDS")] = 30,
    drain: Annotated[float, limit("What requests in hand get to finish after SIGTERM.", "SECONDS", 0)] = 60,
    *,
    loading: dict[str, Any],
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from specloom.engine.loading import load
    from specloom.engine.sampling import SamplingOptions
    from specloom.engine.settings import parse_size
    from specloom.serve.app import create_app
    from specloom.serve.running import Server, bind
    from specloom.serve.settings import ServerSettings

    settings = ServerSettings(
        model if served_name is None else served_name,
        os.environ.get(KEY_VARIABLE) if api_key is None else api_key,  # an empty one is refused, not taken for none
        tool_format,
        max_queue,
        parse_size(max_body, "--max-body"),
        client_timeout,
    )
    SamplingOptions().updated({"tool_format": tool_format})  # a bad option need not wait for the weights
    with bind(host, port) as listener, load(model, **loading) as loaded:
        if loaded.tokenizer is None:
            logging.getLogger("specloom.serve").warning("%s has no tokenizer: it takes ids, and gives no text.", model)
        Server(create_app(loaded, settings), listener, drain, log_requests).run()
