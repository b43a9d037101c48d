"""A checkpoint as its makers would publish it, for a converter that knows only their keys and names."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor

from specloom.engine.load.opening import open_source
from specloom.registry.config.scope import Scope
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import plain
from specloom.registry.validate.outline import keys_under

WEIGHTS = "model.safetensors"
_EXPONENT = -4  # of every MXFP4 scale, which suits the random weights of a tiny model
_LEVELS = torch.tensor([sign * size * 2.0**_EXPONENT for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def published(folder: Path) -> Path:
    """A copy within `folder`, if published.yaml has rules for its type, and otherwise `folder` itself."""
    config = json.loads((folder / "config.json").read_text())
    rules = _rules().get(config["model_type"])
    if not rules:
        return folder
    copy = folder / "published"
    copy.mkdir(exist_ok=True)
    for file in folder.glob("*.json"):
        shutil.copy(file, copy)
    _set_keys(config, rules.get("keys", {}), open_source(folder, None, None, False).blueprint(None, None).scope)
    (copy / "config.json").write_text(json.dumps(config, indent=2))
    tensors: dict[str, Tensor] = {}
    for name, values in load_file(folder / WEIGHTS).items():
        stored = values.mT if _matches(name, rules, "transposed") else values
        for new_name, part in _renamed(name, stored, rules.get("names", {})):
            tensors |= (
                _as_mxfp4(new_name, part) if _matches(name, rules, "mxfp4") else {new_name: part.clone().contiguous()}
            )
    save_file(tensors, copy / WEIGHTS)
    (copy / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, WEIGHTS)}))
    return copy


def round_as_published(model_type: str, model: torch.nn.Module) -> bool:
    """Rounds the weights that the copy will hold in four bits, so that it loses nothing. Says whether there are any."""
    rules = _rules().get(model_type, {})
    rounded = [values for name, values in model.state_dict().items() if _matches(name, rules, "mxfp4")]
    for values in rounded:
        values.copy_(_LEVELS[_codes(values)])
    return bool(rounded)


def _set_keys(config: dict[str, Any], keys: Mapping[str, Any], scope: Scope) -> None:
    def evaluated(rule: str, layer: int) -> Any:
        with scope.in_layer(layer):
            return plain(scope.evaluate(rule, scope.spec.tree.where["spec_version"]))

    for key, value in keys.items():
        if is_expression(value):
            by_layer = [evaluated(value, layer) for layer in range(scope.layer_count())]
            value = by_layer if "layer" in keys_under(value) else by_layer[0]
        *parents, last = key.split(".")
        section = reduce(lambda node, name: node.setdefault(name, {}), parents, config.get("text_config", config))
        if value is None:
            section.pop(last, None)
        else:
            section[last] = value


def _renamed(name: str, values: Tensor, names: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    pattern = next((pattern for pattern in names if re.search(pattern, name)), None)
    if pattern is None:
        yield name, values
        return
    replacements = [names[pattern]] if isinstance(names[pattern], str) else names[pattern]
    for place, replacement in enumerate(replacements):
        new_name = re.sub(pattern, replacement, name)
        part = values.chunk(len(replacements), -2)[place] if len(replacements) > 1 else values
        if "{expert}" in new_name:
            yield from ((new_name.format(expert=expert), matrix) for expert, matrix in enumerate(part))
        else:
            yield new_name, part


def _as_mxfp4(name: str, values: Tensor) -> dict[str, Tensor]:
    codes = _codes(values).to(torch.uint8)
    scales = torch.full((len(codes), codes.shape[1] // 32), 127 + _EXPONENT, dtype=torch.uint8)
    return {name: codes[:, ::2] | codes[:, 1::2] << 4, name.replace(".weight", ".scale"): scales}


def _codes(values: Tensor) -> Tensor:
    return (values[..., None] - _LEVELS).abs().argmin(-1)


def _matches(name: str, rules: Mapping[str, Any], kind: str) -> bool:
    return kind in rules and re.search(rules[kind], name) is not None


@cache
def _rules() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
