"""specloom serve"""

import os
from typing import Annotated, Any

from typer import Option

from specloom.cli import options
from specloom.engine.sizes import parse_size
from specloom.errors import RequestError
from specloom.serve.settings import KEY_VARIABLE, MAX_REPLICAS, ServerSettings


def limit(help: str, metavar: str, min: int | None = None) -> Any:
    return Option(help=help, metavar=metavar, min=min, rich_help_panel="Limits")


def on_ray(help: str, metavar: str, min: int | None = None, max: int | None = None) -> Any:
    return Option(help=help, metavar=metavar, min=min, max=max, rich_help_panel="Replicas")


@options.loads_a_model
def serve(
    model: options.ModelArgument,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help=f"Required on every route but /health. Or set {KEY_VARIABLE}.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let web pages at it, such as http://localhost:3000, call. It may be repeated."),
    ] = None,
    served_name: Annotated[str | None, Option(metavar="NAME", help="The model's id, in place of MODEL.")] = None,
    tool_format: Annotated[str | None, Option(help="json or xml, in place of the spec's form of tool call.")] = None,
    log_requests: Annotated[bool, Option("--log-requests", help="Print a line for each request.")] = False,
    max_queue: Annotated[int, limit("Sequences that may run or wait. Past it, a request gets 429.", "N", 1)] = 1024,
    max_body: Annotated[str, limit("Past it, a request gets 413.", "SIZE")] = "8MiB",
    client_timeout: Annotated[float, limit("A client that stalls for so long is dropped.", "SECONDS")] = 30,
    drain: Annotated[float, limit("What requests in hand get to finish after SIGTERM.", "SECONDS", 0)] = 60,
    replicas: Annotated[int | None, on_ray("Run so many engines, on Ray Serve.", "N", 1, MAX_REPLICAS)] = None,
    ray_address: Annotated[
        str | None, on_ray("A cluster's HOST:PORT or auto, in place of a local Ray.", "ADDRESS")
    ] = None,
    replica_cpus: Annotated[int | None, on_ray("For each replica, in place of an equal share.", "N", 1)] = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from specloom.serve.api.origins import named_origins, own_hosts
    from specloom.serve.running import Server, bind

    settings = ServerSettings(
        model if served_name is None else served_name,
        os.environ.get(KEY_VARIABLE) if api_key is None else api_key,  # an empty one is refused, not taken for none
        tool_format,
        max_queue,
        parse_size(max_body, "--max-body"),
        client_timeout,
        origins=named_origins(allow_origin or ()),
        hosts=own_hosts(host),
    )
    if replicas is None and ray_address is None:
        if replica_cpus is not None:
            raise RequestError("--replica-cpus needs --replicas.")
        from specloom.serve.api.app import loaded_app

        serving = loaded_app(model, loading, settings)
    else:
        from specloom.serve.replicas.cluster import replicated_app

        serving = replicated_app(model, loading, settings, replicas or 1, ray_address, replica_cpus)
    with bind(host, port) as listener, serving as app:
        Server(app, listener, drain, log_requests).run()
