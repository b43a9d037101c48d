"""specloom serve"""

import os
from typing import Annotated, Any

from typer import Option

from specloom.cli import options
from specloom.cli.options import flag
from specloom.engine.sizes import parse_size
from specloom.errors import RequestError
from specloom.serve.settings import KEY_VARIABLE, MAX_REPLICAS, ServerSettings

_ACCESS = "Address and access"
_API = "API"
_LIMITS = "Limits"
_REPLICAS = "Replicas"


@options.loads_a_model
def serve(
    model: options.ModelArgument,
    host: Annotated[str, flag(_ACCESS, "ADDRESS", "Listen on this address. 0.0.0.0 means all of them.")] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="Listen on this port. 0 takes any.", rich_help_panel=_ACCESS)
    ] = 8000,
    api_key: Annotated[
        str | None, flag(_ACCESS, "KEY", f"Require this key on every route but /health. {KEY_VARIABLE} sets it too.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        flag(_ACCESS, "ORIGIN", "Answer web pages from here, as in http://localhost:3000. This flag may be repeated."),
    ] = None,
    served_name: Annotated[str | None, flag(_API, "NAME", "Give the model this id in place of MODEL.")] = None,
    tool_format: Annotated[
        str | None, flag(_API, "FORMAT", "Read tool calls in this chat format, whatever the template says.")
    ] = None,
    log_requests: Annotated[bool, flag(_API, None, "Print a line for each request.", "--log-requests")] = False,
    max_queue: Annotated[int, flag(_LIMITS, "N", "Answer 429 once N sequences are running or waiting.", min=1)] = 1024,
    max_body: Annotated[str, flag(_LIMITS, "SIZE", "Answer 413 to a request that is larger than this.")] = "8MiB",
    client_timeout: Annotated[float, flag(_LIMITS, "SECONDS", "Drop a client that stalls for this long.")] = 30,
    step_timeout: Annotated[
        float, flag(_LIMITS, "SECONDS", "Fail /health when a step has made no progress for this long.")
    ] = 300,
    drain: Annotated[
        float, flag(_LIMITS, "SECONDS", "After SIGTERM or Ctrl-C, give open requests this long to finish.", min=0)
    ] = 60,
    replicas: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=MAX_REPLICAS,
            help="Run N copies of the model, each in its own process.",
            rich_help_panel=_REPLICAS,
        ),
    ] = None,
    ray_address: Annotated[
        str | None, flag(_REPLICAS, "ADDRESS", "Run the replicas on the Ray cluster at this HOST:PORT, or pass auto.")
    ] = None,
    replica_cpus: Annotated[
        int | None, flag(_REPLICAS, "N", "Give each replica N CPUs in place of an equal share.", min=1)
    ] = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    from specloom.serve.api.origins import named_origins, own_hosts
    from specloom.serve.running import Server, bind

    settings = ServerSettings(
        name=model if served_name is None else served_name,
        api_key=os.environ.get(KEY_VARIABLE) if api_key is None else api_key,  # an empty key is an error
        tool_format=tool_format,
        max_queue=max_queue,
        max_body=parse_size(max_body, "--max-body"),
        client_timeout=client_timeout,
        step_timeout=step_timeout,
        origins=named_origins(allow_origin or ()),
        hosts=own_hosts(host),
    )
    if ray_address is not None:
        from specloom.serve.replicas.cluster import cluster_app

        serving = cluster_app(model, loading, settings, replicas or 1, ray_address, replica_cpus)
    elif replicas is not None:
        from specloom.serve.replicas.local import local_app

        serving = local_app(model, loading, settings, replicas, replica_cpus)
    elif replica_cpus is not None:
        raise RequestError("--replica-cpus needs --replicas.")
    else:
        from specloom.serve.api.app import loaded_app

        serving = loaded_app(model, loading, settings)
    with bind(host, port) as listener, serving as app:
        Server(app, listener, drain, log_requests).run()
