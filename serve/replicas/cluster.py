"""Replicas for `specloom serve`, on a Ray of its own or on a cluster. The front stays in this process."""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil
from fastapi import FastAPI

from specloom.errors import RequestError, ResourceError
from specloom.serve import require_ray
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.reservations import share_of
from specloom.serve.settings import KEY_VARIABLE, ServerSettings

_OBJECT_STORE = 2**29  # bytes. It holds only large bodies, and Ray's default is 30% of the memory
_LAST_WAIT = 5  # seconds

# Ray reads these as it is imported, and its processes inherit them.
_ANYWHERE = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address the loopback one
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own calls
}


@contextmanager
def replicated_app(
    source: str,
    loading: Mapping[str, Any],
    settings: ServerSettings,
    count: int,
    address: str | None = None,
    cpus: int | None = None,
) -> Iterator[FastAPI]:
    """However it is left, it removes what it started."""
    if address is not None and (not address or "://" in address or address == "local"):
        raise RequestError(f"--ray-address must be the HOST:PORT of a cluster's head, or auto, not {address!r:.60}.")
    os.environ.update(_ANYWHERE if address else _ANYWHERE | _LOCAL)
    os.environ.pop(KEY_VARIABLE, None)  # only the front needs it
    require_ray("--ray-address" if address else "--replicas")
    import ray

    from specloom.serve.replicas.replica import replicas

    with ExitStack() as started:
        started.callback(_leave, set(psutil.Process().children(recursive=True)))
        _join(address)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Ray's own handler would skip the rest of this
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share = share_of(machines, ray.available_resources() if address else machines[0], count, loading, cpus)
        # A cluster's workers have another working directory.
        loading = {**loading, "spec": _absolute(loading.get("spec"))}
        applications = replicas(_absolute(source), loading, settings, count, share, _LAST_WAIT)
        yield front_app(_deploy(applications, started if address else ExitStack()), settings)


def _absolute(path: Any) -> Any:
    return os.path.abspath(path) if path and os.path.exists(path) else path


def _join(address: str | None) -> None:
    import ray

    local = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE}
    joined = {"log_to_driver": False}  # a cluster's controller would print here about every application
    try:
        with _no_dashboard():
            ray.init(address or "local", logging_level=logging.ERROR, **(joined if address else local))
    except Exception as error:  # Ray raises the base class too
        what = f"cannot join a Ray cluster at {address}" if address else "cannot start Ray"
        raise ResourceError(f"{what}: {error}") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


@contextmanager
def _no_dashboard() -> Iterator[None]:
    """Told to have none, Ray still starts two parts of it that Serve does not need, and has no option against them.

    One asks the clouds' metadata services where it is. The other takes jobs over HTTP, and imports so much that a busy
    machine misses Ray's 15 seconds for it; it is left as an install without the dashboard's packages would have it.
    """
    with (
        patch("ray._private.services.start_api_server", return_value=(None, None), create=True),
        patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError(), create=True),
    ):
        yield


def _deploy(applications: list[Any], started: ExitStack) -> list[Any]:
    """A handle to each, once all have loaded."""
    from ray import serve

    from specloom.serve.replicas.replica import refusal

    names = [f"specloom-{run}-{index}" for run in [secrets.token_hex(4)] for index in range(len(applications))]
    before = serve.status()
    started.callback(_remove, names, ours=not (before.applications or before.proxies))
    if not (before.applications or before.proxies):
        # The controller would print a traceback for each failure that is reported here in a line.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    targets = [serve.RunTarget(app, name, route_prefix=None) for app, name in zip(applications, names, strict=True)]
    try:
        return serve.run_many(targets)
    except RuntimeError as error:
        states = [state for name, state in serve.status().applications.items() if name in names]
        failed = [each for state in states for each in state.deployments.values() if each.status == "DEPLOY_FAILED"]
        report = failed[0].message if failed else str(error)
        raise ResourceError(refusal(report) or f"a replica did not start. {report}") from None


def _remove(names: list[str], ours: bool) -> None:
    """Serve itself goes too if it was started for these replicas, and has been given nothing else."""
    from ray import serve

    if ours and serve.status().applications.keys() <= set(names):
        return serve.shutdown()
    for name in names:
        serve.delete(name)
    return None


def _leave(others: set[psutil.Process]) -> None:
    """Ray's workers would outlive it for a while, and one that is loading a model for a long while."""
    import ray

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ours = set(psutil.Process().children(recursive=True)) - others
    ray.shutdown()
    for process in ours:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(ours, _LAST_WAIT)
