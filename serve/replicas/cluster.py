"""Replicas on a Ray cluster, for `specloom serve --ray-address`. The front stays in this process."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from fastapi import FastAPI

from specloom.errors import RequestError, ResourceError
from specloom.serve import require_ray
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.links import ServeHandle
from specloom.serve.replicas.reservations import share_of
from specloom.serve.running import cleaning_up, exit_at_sigterm
from specloom.serve.settings import KEY_VARIABLE, ServerSettings

_REPLICA_DRAIN = 5  # seconds. The front has already drained when the replicas are removed


@contextmanager
def cluster_app(
    source: str, loading: Mapping[str, Any], settings: ServerSettings, count: int, address: str, cpus: int | None = None
) -> Iterator[FastAPI]:
    """The front's app, once every replica has loaded. However the block is left, the replicas are removed."""
    if not address or "://" in address or address == "local":
        raise RequestError(f"--ray-address must be the HOST:PORT of a cluster's head, or auto, not {address!r:.60}.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Ray reads it as it is imported
    os.environ.pop(KEY_VARIABLE, None)  # only the front needs the key
    require_ray("--ray-address")
    import ray
    from ray.util.queue import Queue

    from specloom.serve.replicas.deployment import deployments, machines

    with cleaning_up() as started:
        started.callback(ray.shutdown)
        _connect(address)
        share = share_of(list(machines().values()), ray.available_resources(), count, loading, cpus)
        # The cluster's processes have another working directory.
        source = _absolute(source)
        loading = {**loading, "spec": _absolute(loading.get("spec"))}
        load_errors = Queue(actor_options={"num_cpus": 0})
        applications = deployments(source, loading, settings, count, share, _REPLICA_DRAIN, load_errors)
        handles = _deploy(applications, load_errors, started)
        load_errors.shutdown(force=True)
        yield front_app([ServeHandle(handle) for handle in handles], settings)


def _absolute(path: Any) -> Any:
    return os.path.abspath(path) if path and os.path.exists(path) else path


def _connect(address: str) -> None:
    import ray

    try:
        # With log_to_driver, the cluster's controller would print here about every application.
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises the base class too
        raise ResourceError(f"cannot join a Ray cluster at {address}: {error}") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    exit_at_sigterm()  # Ray has just set a handler of its own, which would skip the clean-up


def _deploy(applications: list[Any], load_errors: Any, started: ExitStack) -> list[Any]:
    """Serve's handle to each replica, once all have loaded."""
    from ray import serve

    run = secrets.token_hex(4)
    names = [f"specloom-{run}-{index}" for index in range(len(applications))]
    before = serve.status()
    serve_is_ours = not (before.applications or before.proxies)
    started.callback(_remove, names, serve_is_ours)
    if serve_is_ours:
        # The controller would print a traceback for each failure that is reported here in one line.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    targets = [serve.RunTarget(app, name, route_prefix=None) for app, name in zip(applications, names, strict=True)]
    try:
        return serve.run_many(targets)
    except RuntimeError as error:
        if not load_errors.empty():
            raise ResourceError(load_errors.get()) from None
        raise ResourceError(f"a replica did not start. {_failure_report(names) or error}") from None


def _failure_report(names: list[str]) -> str | None:
    from ray import serve

    for name, application in serve.status().applications.items():
        for deployment in application.deployments.values():
            if name in names and deployment.status == "DEPLOY_FAILED":
                return deployment.message
    return None


def _remove(names: list[str], serve_is_ours: bool) -> None:
    """Serve itself stops too, if it was started for these replicas and has been given nothing else since."""
    from ray import serve

    if serve_is_ours and serve.status().applications.keys() <= set(names):
        serve.shutdown()
    else:
        for name in names:
            serve.delete(name)
