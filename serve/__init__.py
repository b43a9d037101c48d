"""The HTTP API: one engine, or replicas on this machine or on Ray Serve."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from specloom.arguments import public
from specloom.errors import ResourceError

__all__ = ["build_app"]


@public
def build_app(args: Mapping[str, Any]) -> Any:
    """The application for a config file of Ray Serve, which names it as `import_path: specloom.serve:build_app`."""
    require_ray("build_app")
    from specloom.serve.replicas.ingress import application

    return application(args)


def require_ray(user: str) -> None:
    if find_spec("ray") is None:
        raise _lacking(user, "ray")
    try:
        import ray.serve  # noqa: F401
    except ImportError as error:  # Ray was installed without its serve extra
        raise _lacking(user, error.name or "a part of it") from None


def _lacking(user: str, name: str) -> ResourceError:
    remedy = "In a checkout of specloom, run: pip install '.[ray]'"
    return ResourceError(f"{user} needs Ray Serve, and {name} is not installed. {remedy}")
