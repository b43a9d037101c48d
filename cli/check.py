"""specloom check"""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from specloom.cli import options
from specloom.cli.fuzz import imported
from specloom.errors import RequestError

if TYPE_CHECKING:
    from specloom.engine.inspection import Inspection


@options.loads_a_model
def check(
    target: Annotated[str, Argument(metavar="MODEL_OR_SPEC", help="A folder, hub id, spec file or model type.")],
    parity: Annotated[bool, Option("--parity", help="Also run the model, and compare it with transformers.")] = False,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="What --parity compares with: module:Class, a folder or a dump.")
    ] = None,
    json: options.Json = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Validate a spec, or a model's config and tensor names, and plan its memory, without loading weights."""
    from specloom.engine.inspection import inspect
    from specloom.engine.sources import config_source, open_source
    from specloom.registry.spec import is_spec_path

    spec, revision, overrides = loading.pop("spec"), loading.pop("revision"), loading.pop("config_overrides")
    backend, trust_remote_code = loading["backend"], loading.pop("trust_remote_code")
    is_spec = is_spec_path(target) or not (os.path.exists(target) or "/" in target)
    if reference is not None and not parity:
        raise RequestError("--reference is for --parity. Pass both.")
    if parity and (is_spec or target.endswith(".json")):
        raise RequestError(f"--parity needs a model's weights, and {target} has none. For a spec, use specloom fuzz.")
    if parity and overrides:
        raise RequestError("--parity compares the checkpoint as it is, so it cannot take --set.")
    if is_spec:
        _check_spec(target, json)
        return
    source = config_source(target) if target.endswith(".json") else open_source(target, revision=revision)
    found = inspect(source, source.blueprint(spec, overrides), **loading)
    if not json:
        _print(found)
    report = None
    if parity:
        from specloom.parity.comparing import compare

        theirs = imported(reference)
        report = compare(target, spec, theirs, backend=backend, revision=revision, trust_remote_code=trust_remote_code)
    if json:
        options.print_json(asdict(found) | ({"parity": report.to_dict()} if report else {}))
    elif report:
        print(f"\n{report}")
    if report and not report.passed:
        raise Exit(1)


def _print(found: "Inspection") -> None:
    from specloom.engine.placement import in_units

    tensors = "not checked: there are no weights on this machine"
    if found.tensors:
        tensors = f"{found.tensors['used']} fit, {found.tensors['skipped']} skipped by the spec"
    download = "unknown" if found.download_bytes is None else in_units(found.download_bytes)
    holds = f"up to {found.sequences:,} sequences at once, the longest of {found.longest_sequence:,} tokens"
    options.print_rows(
        [
            ("model type", found.model_type),
            ("spec", found.spec),
            ("blocks", ", ".join(f"{count} {name}" for name, count in found.blocks.items())),
            ("parameters", f"{found.parameters:,}"),
            ("download", download if found.download_bytes != 0 else "none"),
            ("weights", f"{in_units(found.weight_bytes)} in {found.dtype}"),
            ("cache", f"{in_units(found.bytes_per_token)} a token, {in_units(found.bytes_per_sequence)} a sequence"),
            ("context", f"{found.context:,} tokens, for which one sequence takes {in_units(found.bytes_at_context)}"),
            ("workspace", f"{in_units(found.workspace_bytes)} for steps of {found.max_batch_tokens:,} tokens"),
            ("memory", found.shortfall or f"{in_units(found.memory)}: {holds}"),
            *([("speculation", f"by {found.drafter}")] if found.drafter else []),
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
