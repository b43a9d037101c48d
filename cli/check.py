"""specloom check"""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from specloom.cli import options
from specloom.cli.fuzz import imported
from specloom.errors import RequestError

if TYPE_CHECKING:
    from specloom.engine.load.sources import Source
    from specloom.parity.compare.loss import Loss
    from specloom.registry.factory import Blueprint
    from specloom.tools.inspection import Inspection


@options.loads_a_model
def check(
    target: Annotated[str, Argument(metavar="MODEL_OR_SPEC", help="A folder, hub id, spec file or model type.")],
    parity: Annotated[
        bool,
        Option("--parity", help="Also run the model, and compare it with transformers; with --quantize, with itself."),
    ] = False,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="What --parity compares with: module:Class, a folder or a dump.")
    ] = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="The text for --parity --quantize, in place of the built-in one.")
    ] = None,
    json: options.Json = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Validate a spec, or a model's config and tensor names, and plan its memory, without loading weights."""
    from specloom.engine.load.sources import config_source, open_source
    from specloom.registry.spec import is_spec_path
    from specloom.tools.inspection import inspect
    from specloom.weights.readers.converted_folder import WEIGHTS

    everything = dict(loading)
    quantized = loading["quantize"] is not None
    spec = loading.pop("spec")
    revision = loading.pop("revision")
    overrides = loading.pop("config_overrides")
    backend = loading["backend"]
    trust_remote_code = loading.pop("trust_remote_code")
    is_model = os.path.exists(target) or "/" in target or target.lower().endswith(".gguf")
    is_spec = is_spec_path(target) or not is_model
    if text is not None and not (parity and quantized):
        raise RequestError("--text is for --parity with --quantize. Pass all three.")
    if reference is not None and not parity:
        raise RequestError("--reference is for --parity. Pass both.")
    if parity and (is_spec or target.endswith(".json")):
        raise RequestError(f"--parity needs a model's weights, and {target} has none. For a spec, use specloom fuzz.")
    if parity and overrides and not quantized:
        raise RequestError("--parity compares the checkpoint as it is, so it cannot take --set.")
    if (loading["tensor_parallel"] or 1) > 1 and (is_spec or (parity and not quantized)):
        raise RequestError(
            "--tensor-parallel plans the memory of a model or a config. To test a split, use specloom fuzz."
        )
    if is_spec and quantized:
        raise RequestError(f"--quantize needs a model or its config, and {target} is a spec.")
    if is_spec:
        _check_spec(target, json)
        return
    source = config_source(target) if target.endswith(".json") else open_source(target, revision=revision)
    blueprint = source.blueprint(spec, overrides)
    found = inspect(source, blueprint, **loading)
    if parity and quantized:
        _print_loss(found, _loss(source, blueprint, target, reference, text, everything), reference, json)
        return
    if parity and source.folder and (source.folder / WEIGHTS).exists():
        raise RequestError(
            f"{target} is a converted checkpoint, which transformers cannot read. To compare it with its source, "
            "add --quantize exact --reference SOURCE."
        )
    if not json:
        _print(found)
    report = None
    if parity:
        from specloom.parity.compare.comparing import compare

        theirs = imported(reference)
        report = compare(target, spec, theirs, backend=backend, revision=revision, trust_remote_code=trust_remote_code)
    if json:
        options.print_json(asdict(found) | ({"parity": report.to_dict()} if report else {}))
    elif report:
        print(f"\n{report}")
    if report and not report.passed:
        raise Exit(1)


def _loss(
    source: "Source",
    blueprint: "Blueprint",
    target: str,
    reference: str | None,
    text: str | None,
    loading: dict[str, Any],
) -> "Loss":
    from specloom.engine.loader import load
    from specloom.parity.compare.loss import MAX_TEXT_BYTES, measure, windows_of
    from specloom.weights.text_files import read_text, user_path

    decoder = blueprint.decoder
    tokenizer = source.tokenizer(loading["trust_remote_code"])
    words = None if text is None else read_text(user_path(text), MAX_TEXT_BYTES, RequestError)
    windows = windows_of(words, tokenizer, decoder.vocabulary, loading["max_context"] or decoder.context)
    loading = loading | {"prefix_cache": False, "max_context": len(windows[0])}
    plain: dict[str, Any] = loading | {"quantize": None} | ({"revision": None, "spec": None} if reference else {})
    return measure(lambda: load(reference or target, **plain), lambda: load(target, **loading), windows)


def _print_loss(found: "Inspection", loss: "Loss", reference: str | None, json: bool) -> None:
    if json:
        options.print_json(asdict(found) | {"parity": asdict(loss)})
        return
    _print(found)
    print(f"\nAgainst {reference or 'the model with no plan'}, over {loss.tokens:,} tokens:")
    options.print_rows(
        [
            ("KL divergence", f"{loss.kl_divergence:.3g} nats a token, and at most {loss.kl_divergence_max:.3g}"),
            ("top-1 agreement", f"{loss.top1_agreement:.1%}"),
            ("not proved", "that the spec and the decoding are right, since specloom ran both sides"),
        ]
    )


def _print(found: "Inspection") -> None:
    from specloom.engine.execute.placement import in_units

    tensors = "not checked: there are no weights on this machine"
    if found.tensors:
        tensors = f"{found.tensors['used']} fit, {found.tensors['skipped']} skipped by the spec"
    download = "unknown" if found.download_bytes is None else in_units(found.download_bytes)
    holds = f"up to {found.sequences:,} sequences at once, the longest of {found.longest_sequence:,} tokens"
    weights = in_units(found.weight_bytes) + " besides the experts" * bool(found.expert_cache)
    plain = {name for sizes in found.storage.values() for name in sizes} <= {"exact"}
    roles = [
        (f"  {role}", ", ".join(f"{in_units(size)} {name}" for name, size in sizes.items()))
        for role, sizes in ({} if plain else found.storage).items()
    ]
    options.print_rows(
        [
            ("model type", found.model_type),
            ("spec", found.spec),
            ("blocks", ", ".join(f"{count} {name}" for name, count in found.blocks.items())),
            ("parameters", f"{found.parameters:,}"),
            *([("format", found.quantization)] if found.quantization else []),
            ("download", download if found.download_bytes != 0 else "none"),
            *([("ranks", f"{found.tensor_parallel}; the sizes below are for each")] * (found.tensor_parallel > 1)),
            ("weights", f"{weights} in {found.dtype}" if plain else f"{weights}, with dtype {found.dtype}"),
            *roles,
            *(("note", notice) for notice in found.notices),
            *([("expert cache", found.expert_cache["text"])] if found.expert_cache else []),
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
    from specloom.registry.validate.validation import validate

    spec = load_spec(target)
    validate(spec)
    if json:
        options.print_json({"spec": str(spec.path), "model_type": spec.model_type})
    else:
        print(f"{spec.path} is a valid spec for {', '.join(spec.schema.model_type)}.")
