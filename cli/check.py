"""specloom check"""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from specloom.cli import options
from specloom.cli.fuzz import imported
from specloom.cli.options import flag
from specloom.errors import RequestError

if TYPE_CHECKING:
    from specloom.engine.load.source import Source
    from specloom.parity.compare.loss import Loss
    from specloom.registry.factory import Blueprint
    from specloom.tools.inspection import Inspection

Rows = Iterator[tuple[str, str]]  # a label and its value

_PARITY = "Parity"


@options.loads_a_model
def check(
    target: Annotated[
        str, Argument(metavar="MODEL_OR_SPEC", help="Name a folder, a .gguf file, a hub id, a spec file or a type.")
    ],
    parity: Annotated[
        bool,
        flag(
            _PARITY,
            None,
            "Also run the model and compare it with transformers. With --quantize, compare it with itself unquantised.",
            "--parity",
        ),
    ] = False,
    reference: Annotated[
        str | None, flag(_PARITY, "MODEL", "Compare with this module:Class, folder or dump instead.")
    ] = None,
    text: Annotated[
        str | None, flag(_PARITY, "FILE", "With --quantize, compare on this text in place of the built-in one.")
    ] = None,
    json: options.Json = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Validate a model or a spec, and plan the model's memory.

    It reads the config and the tensors' names. Only --parity loads weights.
    """
    from specloom.engine.load.opening import config_source, open_source
    from specloom.registry.spec import is_spec_path
    from specloom.tools.inspection import inspect
    from specloom.weights.readers.converted_folder import WEIGHTS

    everything = dict(loading)
    quantized = loading["quantize"] is not None
    spec = loading.pop("spec")
    revision = loading.pop("revision")
    adapter = loading.pop("adapter")
    overrides = loading.pop("config_overrides")
    placed = {name: loading[name] for name in ("backend", "device")}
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
    sharded = (loading["tensor_parallel"] or 1) > 1
    against_transformers = parity and not quantized
    if sharded and (is_spec or against_transformers):
        raise RequestError(
            "--tensor-parallel plans the memory of a model or a config. To test a split, use specloom fuzz."
        )
    if adapter and (is_spec or target.endswith(".json")):
        raise RequestError(f"--adapter needs a model's weights, and {target} has none.")
    if is_spec and quantized:
        raise RequestError(f"--quantize needs a model or its config, and {target} is a spec.")
    if is_spec:
        _check_spec(target, json)
        return
    is_config = target.endswith(".json")
    source = config_source(target) if is_config else open_source(target, revision=revision, adapter=adapter)
    if against_transformers and source.adapter:
        raise RequestError("--parity compares a checkpoint with no adapter. Check the base alone.")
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
    if not parity:
        if json:
            options.print_json(asdict(found))
        return

    from specloom.parity.compare.comparing import compare

    theirs = imported(reference)
    report = compare(target, spec, theirs, **placed, revision=revision, trust_remote_code=trust_remote_code)
    if json:
        options.print_json(asdict(found) | {"parity": report.to_dict()})
    else:
        print(f"\n{report}")
    if not report.passed:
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
    plain: dict[str, Any] = loading | {"quantize": None}
    if reference:
        plain |= {"revision": None, "spec": None}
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
    options.print_rows([*_model_rows(found), *_weight_rows(found), *_reserved_rows(found), *_running_rows(found)])


def _model_rows(found: "Inspection") -> Rows:
    yield "model type", found.model_type
    yield "spec", found.spec
    yield "blocks", ", ".join(f"{count} {name}" for name, count in found.blocks.items())
    yield "parameters", f"{found.parameters:,}"
    yield "  active", f"{found.active_parameters:,} for each token"
    yield "FLOPs", f"{found.flops_per_token:,} a token in matmuls with weights"
    if found.quantization:
        yield "format", found.quantization
    if found.download_bytes is None:
        yield "download", "unknown"
    else:
        yield "download", _size(found.download_bytes) if found.download_bytes else "none"
    if found.tensor_parallel > 1:
        yield "ranks", f"{found.tensor_parallel}; the sizes below are for each"


def _weight_rows(found: "Inspection") -> Rows:
    weights = _size(found.weight_bytes)
    if found.expert_cache:
        weights += " besides the experts"
    formats = {name for sizes in found.storage.values() for name in sizes}
    if formats <= {"exact"}:
        yield "weights", f"{weights} in {found.dtype}"
    else:
        yield "weights", f"{weights}, with dtype {found.dtype}"
        for role, sizes in found.storage.items():
            yield f"  {role}", ", ".join(f"{_size(size)} {name}" for name, size in sizes.items())
    for notice in found.notices:
        yield "note", notice
    if found.expert_cache:
        yield "expert cache", found.expert_cache["text"]


def _reserved_rows(found: "Inspection") -> Rows:
    """What loading would set aside besides the weights, and the budget that sizes it."""
    reserved = found.kv_cache_bytes + found.state_bytes + found.workspace_bytes + found.process_bytes
    yield "reserved", f"{_size(reserved)} besides the weights"
    rates = []
    if found.bytes_per_token or not found.window_bytes:
        rates.append(f"{_size(found.bytes_per_token)} a token")
    if found.window_bytes:
        rates.append(f"{_size(found.window_bytes)} a sequence for full windows")
    yield "  KV cache", f"{_size(found.kv_cache_bytes)}, at {' and '.join(rates)}"
    if found.state_bytes:
        yield "  recurrent state", f"{_size(found.state_bytes)}, at {_size(found.bytes_per_sequence)} a sequence"
    yield "  workspace", f"{_size(found.workspace_bytes)} for steps of {found.max_batch_tokens:,} tokens"
    if found.process_bytes:
        yield "  process", f"{_size(found.process_bytes)} for Python, its libraries and the tokenizer"
    if found.shortfall:
        yield "memory", found.shortfall
    else:
        yield "memory", f"{_size(found.memory)} is the budget for all of these. --memory sets it."
        yield "holds", f"up to {found.sequences:,} sequences at once, the longest of {found.longest_sequence:,} tokens"
    yield "context", f"{found.context:,} tokens, for which one sequence takes {_size(found.bytes_at_context)}"


def _running_rows(found: "Inspection") -> Rows:
    if found.drafter:
        yield "speculation", f"by {found.drafter}"
    if found.tensors:
        yield "tensors", f"{found.tensors['used']} fit, {found.tensors['skipped']} skipped by the spec"
    else:
        yield "tensors", "not checked: there are no weights on this machine"
    for backend, names in found.operations.items():
        yield f"on {backend}", ", ".join(names)


def _size(count: int) -> str:
    from specloom.engine.execute.placement import in_units  # it imports torch, which --help must not

    return in_units(count)


def _check_spec(target: str, json: bool) -> None:
    from specloom.registry.formats.files import is_format_file
    from specloom.registry.spec import is_spec_path, load_spec
    from specloom.registry.validate.validation import validate
    from specloom.weights.text_files import user_path

    if is_spec_path(target) and is_format_file(path := user_path(target).resolve()):
        _check_format(path, json)
        return
    spec = load_spec(target)
    validate(spec)
    if json:
        options.print_json({"spec": str(spec.path), "model_type": spec.model_type})
    else:
        print(f"{spec.path} is a valid spec for {', '.join(spec.schema.model_type)}.")


def _check_format(path: Path, json: bool) -> None:
    from specloom.registry.formats.files import read_format

    name = read_format(path).name
    if json:
        options.print_json({"chat_format": str(path), "name": name})
    else:
        print(f"{path} is a valid chat format, named {name}.")
