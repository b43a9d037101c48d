"""Language-model architectures as YAML specs. What is exported here is the public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specloom import forking  # noqa: F401 (a child may be the first to load a model)
from specloom.errors import SpecloomError

if TYPE_CHECKING:
    from specloom.engine.loader import from_config, load
    from specloom.engine.model import Model
    from specloom.parity.compare.comparing import compare
    from specloom.parity.fuzz.fuzzing import fuzz
    from specloom.registry.public import architectures, register
    from specloom.training.loading import module

    __version__: str

__all__ = ["Model", "SpecloomError", "architectures", "compare", "from_config", "fuzz", "load", "module", "register"]

# Imported on first use, since most of them bring in torch.
_HOMES = {
    "Model": "engine.model",
    "architectures": "registry.public",
    "compare": "parity.compare.comparing",
    "from_config": "engine.loader",
    "fuzz": "parity.fuzz.fuzzing",
    "load": "engine.loader",
    "module": "training.loading",
    "register": "registry.public",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("specloom")
    if name not in _HOMES:
        raise AttributeError(f"module 'specloom' has no attribute {name!r}")
    return getattr(import_module(f"specloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
