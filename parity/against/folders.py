"""Folders with a tiny checkpoint, its input, and the values that an engine should compute from them."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from specloom.blocks.stack.decoder import EveryTap, Tap
from specloom.errors import ConfigError, RequestError, SpecError, did_you_mean
from specloom.parity.against.engines import INPUT
from specloom.parity.against.published import round_as_published
from specloom.parity.against.variants import Usual, tiny_configs
from specloom.parity.bounds import FLOAT32_BOUND, excess, largest_error
from specloom.parity.configs.branches import Outline
from specloom.parity.configs.cases import Case
from specloom.parity.configs.reach import reach_of
from specloom.parity.configs.space import MAX_STEERED_PARAMETERS, Space, Unusable
from specloom.parity.fuzz.trial import Inconclusive, Trial
from specloom.parity.reference import ReferenceUnavailable, quietly
from specloom.registry.validate.outline import ROPE_KEYS

TOKENS = 40  # past the windows and most original contexts that are drawn
EXPECTED = "expected.safetensors"
CANDIDATES = 16  # configs from which `write_tiny` picks


def case_of(config: dict[str, Any], seed: int) -> Case:
    return Case(config=config, backends=("reference",), lengths=(TOKENS,), seed=seed)


def write_example(space: Space, case: Case, folder: Path, class_name: str | None = None) -> tuple[Trial, list[int]]:
    """Writes the checkpoint and its input. Raises Inconclusive if the reference cannot run the config."""
    trial = Trial(space.reference, case, folder)
    if round_as_published(space.model_type, trial.module):
        trial.write(folder, case.layout)
    config = _with_defaults(case.config, space.reference.config(case.config))
    config["architectures"] = [class_name or space.reference.model_class.__name__]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tokens = case.prompts(space.blueprint(case.config).decoder.vocabulary)[0]
    (folder / INPUT).write_text(json.dumps(tokens))
    trial.expected(tokens)
    return trial, tokens


def write_expected(space: Space, trial: Trial, tokens: list[int]) -> None:
    """The values are the spec's, and are written only if its logits are the reference's."""
    with trial.load(space.spec, "reference") as model:
        (job,) = trial.read(model, [tokens], EveryTap())
    error = largest_error(job.logits, trial.expected(tokens))
    if error > FLOAT32_BOUND:
        raise SpecError(
            f"{space.spec.path} itself differs from {space.reference.name}: {excess(error)}. "
            f"To see where, fuzz it with --replay '{trial.case.to_json()}'"
        )
    values = {_name(tap): value.contiguous() for tap, value in job.tapped.items()}
    save_file({"input_ids": torch.tensor(tokens), "logits": job.logits, **values}, trial.folder / EXPECTED)


def write_tiny(space: Space, folder: Path, seed: int, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config. Of those that were tried, it is the one that runs the most of the spec."""
    given = _by_key(space, overrides)
    with quietly():
        refusal = ""
        for usual in _fullest_first(space, given):
            try:
                config = usual.config(given, MAX_STEERED_PARAMETERS)
                with staged(folder) as staging:
                    write_expected(space, *write_example(space, case_of(config, seed), staging))
            except (Unusable, Inconclusive) as why:
                refusal = refusal or str(why)
            else:
                return config
    if overrides:
        raise ConfigError(f"no tiny {space.model_type} was found with those settings: {refusal}")
    raise ReferenceUnavailable(f"{space.reference.name} cannot be built at a small size. {refusal}".strip())


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write in, which then appears whole as `folder`, or not at all."""
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        parent = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
        try:
            staging = parent / folder.name
            staging.mkdir()
            yield staging
            if folder == Path.cwd():  # replacing it would leave the user's shell in a folder that is gone
                for path in list(staging.iterdir()):
                    os.replace(path, folder / path.name)
            else:
                os.replace(staging, folder)
        finally:
            shutil.rmtree(parent, ignore_errors=True)
    except OSError as cause:
        raise RequestError(f"{folder} cannot be written: {cause.strerror}.") from None


def _with_defaults(config: dict[str, Any], resolved: Any) -> dict[str, Any]:
    """Published configs list every key, so another engine need not know transformers' defaults."""
    if not isinstance(resolved, PreTrainedConfig):
        return dict(config)
    full = json.loads(resolved.to_json_string())
    if config.keys() & {"rope_scaling", "rope_theta"}:
        full.pop("rope_parameters", None)
    for key, value in config.items():
        is_section = isinstance(value, dict) and key in resolved.sub_configs
        if key != "rope_parameters" or key not in full:
            full[key] = _with_defaults(value, getattr(resolved, key)) if is_section else value
    return full


def _by_key(space: Space, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides under the spec's names. A rotary setting may be given as rope_parameters.factor."""
    keys = {name: key for key, domain in space.domains.items() for name in (key, *domain.spellings)}
    given: dict[str, Any] = {}
    for name, value in overrides.items():
        outer, _, inner = name.partition(".")
        if outer in ROPE_KEYS:
            given[outer] = {**given.get(outer, {}), inner: value} if inner else value
        elif name in keys:
            given[keys[name]] = value
        else:
            raise RequestError(f'{space.model_type} has no key "{name}".{did_you_mean(name, [*keys, *ROPE_KEYS])}')
    return given


def _fullest_first(space: Space, given: dict[str, Any]) -> list[Usual]:
    outline = Outline(space.spec)

    def fullness(usual: Usual) -> tuple[int, int]:
        try:
            config = usual.config(given, MAX_STEERED_PARAMETERS)
        except Unusable:
            return 0, 0
        taken = reach_of(outline, config).taken
        branches = sum(outline.branches[name].is_of_model and taken[name] <= TOKENS for name in taken)
        # Equal sizes would hide a swap of two axes.
        return branches, len({value for value in space.flatten(config).values() if type(value) is int and value > 1})

    return sorted(islice(tiny_configs(space, {}), CANDIDATES), key=fullness, reverse=True)


def _name(tap: Tap) -> str:
    if tap.layer is None:
        return tap.part
    return f"layers.{tap.layer}" if tap.part == "output" else f"layers.{tap.layer}.{tap.part}"
