"""One object of a config's quantisation settings, read with its types checked."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from specloom.errors import ConfigError
from specloom.weights.readers.quantized.description import ScaleBlock
from specloom.weights.readers.quantized.patterns import Patterns

MAX_GROUP = 2**24  # columns

_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")


@dataclass(frozen=True)
class QuantizationSettings:
    """Null counts as absent."""

    values: Mapping[str, Any]
    origin: str
    path: str
    method: str  # names the format in messages

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """One of `allowed`, which are in lower case."""
        given = self.get(key, default)
        value = given.lower() if isinstance(given, str) else given
        if not any(type(value) is type(option) and value == option for option in allowed):
            raise self.unsupported(f"{key} = {json.dumps(given, default=str):.60}")
        return value

    def spelling(self, *keys: str) -> str:
        """Of several names for one setting, the first that is given; failing that, the first."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (False, True), default))

    def group(self, key: str, default: int) -> int:
        """Columns, where -1 becomes 0: the whole row."""
        value = self.get(key, default)
        if type(value) is not int or not (value == -1 or 0 < value <= MAX_GROUP):
            raise self.malformed(key, f"a whole number from 1 to {MAX_GROUP:,}, or -1")
        return max(value, 0)

    def block(self, key: str) -> ScaleBlock:
        value = self.get(key)
        sound = isinstance(value, list | tuple) and len(value) == 2
        if not sound or not all(type(size) is int and 0 < size <= MAX_GROUP for size in value):
            raise self.malformed(key, "two sizes, such as [128, 128]")
        return value[0], value[1]

    def within(self, key: str) -> "QuantizationSettings":
        if not isinstance(values := self.get(key, {}), Mapping):
            raise self.malformed(key, "an object")
        return replace(self, values=values, path=f"{self.path}.{key!s:.90}")

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
            raise self.malformed(key, "a list of names")
        return list(value)

    def patterns(self, names: list[str], dialect: Literal["exact", "glob", "free"]) -> Patterns:
        return Patterns(names, dialect, f"{self.origin}: {self.path}")

    def ignored(self, dialect: Literal["glob", "free"]) -> Patterns:
        """The modules that are left unquantised, under any maker's key."""
        return self.patterns([name for key in _IGNORE_KEYS for name in self.names(key)], dialect)

    def unsupported(self, detail: str = "") -> ConfigError:
        return self._refusal(
            f"the checkpoint is quantised ({self.method:.60}{f', {detail}' if detail else ''}), which is not "
            "supported. Use the model's 16-bit release, or one in FP8, NVFP4, MXFP4, AWQ, GPTQ or GGUF."
        )

    def refuse_other_weights(self) -> None:
        """Keys which, in any maker's settings, mean that the stored matrices are not the model's own."""
        for key in ("rotation", "adapter"):
            if self.get(key):
                raise self.unsupported(f"with {key}")
        if self.within("transform_config").get("config_groups"):
            raise self.unsupported("with the rotations of transform_config")
        if (sparse := self.within("sparsity_config").get("format", "dense")) != "dense":
            raise self.unsupported(f"with the sparsity {sparse!s:.60}")
        if self.get("moe_sparsity_config"):
            raise self.unsupported("with the sparsity of moe_sparsity_config")

    def malformed(self, key: str, needed: str) -> ConfigError:
        given = json.dumps(self.get(key), default=str)
        return self._refusal(f"{key!s:.90} must be {needed}, not {given:.60}.")

    def _refusal(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {self.path}: {message}", [self.path.partition(".")[0]])
