"""specloom check"""

import os
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from specloom.cli import options


def check(
    target: Annotated[str, Argument(metavar="MODEL_OR_SPEC", help="A folder, hub id, spec file or model type.")],
    json: options.Json = False,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    spec: options.Spec = None,
    revision: options.Revision = None,
    overrides: options.Overrides = None,
) -> None:
    """Validate a spec, or a model's config and tensor names, without loading weights."""
    from specloom.engine.inspection import inspect
    from specloom.engine.placement import in_units
    from specloom.engine.sources import config_source, open_source
    from specloom.registry.spec import is_spec_path

    if is_spec_path(target) or not (os.path.exists(target) or "/" in target):
        _check_spec(target, json)
        return
    source = config_source(target) if target.endswith(".json") else open_source(target, revision=revision)
    found = inspect(source, source.blueprint(spec, options.assignments(overrides)), dtype, device, backend)
    if json:
        options.print_json(asdict(found))
        return
    tensors = "not checked: there are no weights on this machine"
    if found.tensors:
        tensors = f"{found.tensors['used']} fit, {found.tensors['skipped']} skipped by the spec"
    options.print_rows(
        [
            ("model type", found.model_type),
            ("spec", found.spec),
            ("blocks", ", ".join(f"{count} {name}" for name, count in found.blocks.items())),
            ("parameters", f"{found.parameters:,}"),
            ("weights", f"{in_units(found.weight_bytes)} in {found.dtype}"),
            ("context", f"{found.context:,} tokens"),
            (
                "cache",
                f"{in_units(found.bytes_per_token)} a token, {in_units(found.bytes_per_sequence)} a sequence",
            ),
            ("tensors", tensors),
            *((f"on {runner}", ", ".join(names)) for runner, names in found.operations.items()),
        ]
    )


def _check_spec(target: str, json: bool) -> None:
    from specloom.registry.spec import load_spec
    from specloom.registry.validation import validate

    spec = load_spec(target)
    validate(spec)
    if json:
        options.print_json({"spec": str(spec.path), "model_type": spec.model_type})
    else:
        print(f"{spec.path} is a valid spec for {', '.join(spec.schema.model_type)}.")
