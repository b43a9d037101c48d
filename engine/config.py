"""`model.config`."""

from collections.abc import Iterator, Mapping
from typing import Any

from specloom.registry.config.scope import STANDARD_REQUIRED, Scope


class ModelConfig(Mapping[str, Any]):
    """The config that a model was built from, with its overrides and the spec's defaults. It is read-only.

    Each key is also an attribute. A multimodal model's text keys are repeated at the top level.
    """

    _values: dict[str, Any]

    def __init__(self, scope: Scope) -> None:
        sizes = {name: scope.read(name) for name in STANDARD_REQUIRED}
        read = {name: value for name, value in scope.values.items() if "." not in name}
        vars(self)["_values"] = _copy({**sizes, **scope.inner, **scope.outer, **read})

    def __getitem__(self, key: str) -> Any:
        return _copy(self._values[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):  # `copy` asks before it has set them
            raise AttributeError(f"the config has no key {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("model.config is read-only. To change a key, load the model with config_overrides.")

    def __repr__(self) -> str:
        return f"ModelConfig({self._values!r})"

    def to_dict(self) -> dict[str, Any]:
        """A copy that may be changed."""
        return _copy(self._values)


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
