"""Real weights on real text, layer by layer."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specloom.arguments import public
from specloom.blocks.stack.decoder import EveryTap, Tap
from specloom.engine.jobs import ForwardJob
from specloom.engine.load.opening import open_source
from specloom.engine.load.source import Source
from specloom.engine.loader import load
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.errors import CheckpointError, RequestError, ResourceError, SpecloomError
from specloom.parity.bounds import FLOAT32_BOUND, excess
from specloom.parity.compare.decoded import Decoding, with_decoded_weights
from specloom.parity.compare.report import CompareReport
from specloom.parity.compare.sanity import prediction
from specloom.parity.locate.divergence import HEAD, Divergence, Trace, locate_divergence, spec_lines_of, trace
from specloom.parity.locate.pinpointing import pinpoint
from specloom.parity.reference import ReferenceUnavailable, brief, class_name, find_reference, quietly
from specloom.parity.reports import Failure
from specloom.registry.factory import Blueprint
from specloom.weights.readers.converted_folder import WEIGHTS as CONVERTED
from specloom.weights.readers.mlx_layout import is_from_mlx

TEXT = (
    "A loom holds one set of threads taut, the warp, while another is passed through them. In 1804 a chain "
    "of punched cards began to decide which threads were lifted, so that a pattern became data: change the "
    "cards, and the same machine wove 3 or 300 different cloths.\n\n"
    "def weave(cards):\n    return [lift(c) for c in cards]\n"
)
MAX_TOKENS = 128


@public
def compare(
    source: Any,
    spec: str | os.PathLike[str] | None = None,
    reference: Any = None,
    *,
    backend: str = "auto",
    device: str | torch.device = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> CompareReport:
    """Run a folder, hub id or live model through its spec and through its reference, in float32.

    `reference` is a model class, a live module, another folder, or a safetensors file that holds
    `input_ids`, `logits` and optionally `hidden_states.N`. Left out, it is the source's own class.
    The spec runs on the CPU unless `device` or `backend` asks for a GPU. The reference always does.
    A class gets a quantised checkpoint's weights decoded, by the format's makers where their package is installed.
    """
    opened = open_source(source, revision=revision, code=trust_remote_code)
    if opened.adapter:
        raise RequestError(f"{opened.adapter.name} has an adapter, and only a plain checkpoint can be compared.")
    blueprint = opened.blueprint(spec, None)
    layers = len(blueprint.layers)
    hidden = blueprint.scope.size("hidden_size")
    recorded = isinstance(reference, str | os.PathLike) and Path(reference).suffix == ".safetensors"
    decoding = None
    if recorded:
        name = str(reference)
        tokens, theirs = _recorded(Path(reference), layers)
    else:
        if blueprint.quantization and opened.checkpoint and not isinstance(reference, torch.nn.Module):
            decoding = Decoding(blueprint.quantization.name)
        with quietly():
            model_class, make = _reference(source, opened, reference, blueprint, trust_remote_code, decoding)
        name = class_name(model_class)
        named = opened.config.get("architectures") or []
        if opened.checkpoint and named and model_class.__name__ not in named:
            message = (
                f"the checkpoint was saved from {' or '.join(map(str, named))}, but the reference is {name}, so "
                "agreement would prove nothing. Give its own class or modeling code as the reference"
            )
            return CompareReport(blueprint.model_type, name, Failure(message))
    if device == "auto" and backend != "triton":  # a GPU may have no room for the model in float32
        device = "cpu"
    open_model = partial(
        load, source, "float32", device, backend, spec, revision=revision, trust_remote_code=trust_remote_code
    )
    with open_model() as model:
        tokens = tokens if recorded else _tokens(model, blueprint)
        inputs_of(model).check(tokens)
        engine_of(model).run([ours := ForwardJob(tokens, EveryTap())])
        reads_text = model.tokenizer is not None
    predicted = None
    if not recorded:
        try:
            with quietly():
                module = make()
                theirs = trace(module, tokens, layers, hidden)
            if decoding and reads_text:
                predicted = prediction(tokens, ours.logits.cpu(), module.get_input_embeddings().weight)
        except SpecloomError:
            raise
        except Exception as cause:
            raise ReferenceUnavailable(f"{name} cannot be built or run: {brief(cause)}") from cause

    found = locate_divergence(theirs, ours.tapped, ours.logits)
    report = CompareReport(blueprint.model_type, name, tokens=len(tokens), errors=found.errors)
    report.decoding = decoding
    report.prediction = predicted
    if (error := found.errors[HEAD.part]) > FLOAT32_BOUND:
        if not recorded:
            found = _narrowed(found, open_model, module, theirs, tokens)
        report.failure = Failure(
            excess(error), model.backend, spec_lines=spec_lines_of(blueprint, found), **vars(found)
        )
    report.conclude()
    if report.passed and opened.quantized and not decoding:
        report.not_proved.append("the decoding of the quantised weights, unless other code decoded the reference's")
    return report


def _narrowed(
    found: Divergence, open_model: Callable[[], Model], module: Any, theirs: Trace, tokens: list[int]
) -> Divergence:
    """`found`, narrowed to one value within its part, if both models fit in memory at once."""
    try:
        with open_model() as model, quietly():
            finer = pinpoint(found, engine_of(model).runner, module, theirs, tokens, FLOAT32_BOUND)
    except ResourceError:
        return found
    # Deep in a real model, the rounding of earlier layers can make a value look different before the fault does.
    return finer if finer.part == found.part else found


def _reference(
    source: Any, opened: Source, reference: Any, blueprint: Blueprint, trust: bool, decoding: Decoding | None
) -> tuple[type, Any]:
    """The reference's class, and a function that gives it with its weights in float32."""
    live = source if reference is None else reference
    if isinstance(live, torch.nn.Module):
        return type(live), lambda: _in_float32(live)
    if opened.checkpoint is None:
        found = find_reference(reference, blueprint.model_type, trust)
        return found.model_class, lambda: _with_weights(found.model_class(source.config), source)
    folder = opened.checkpoint.folder
    if blueprint.format != "safetensors" or (folder / CONVERTED).exists():
        raise ReferenceUnavailable(
            f"{opened.name} is {'a GGUF file' if blueprint.format == 'gguf' else 'a converted checkpoint'}, so "
            "transformers cannot be run on the same weights. Give recorded logits as the reference, or measure how "
            "far it is from its source: check --parity --quantize exact --reference SOURCE."
        )
    if _rearranged_by_mlx(opened, blueprint):
        raise ReferenceUnavailable(
            f"mlx-lm has rearranged the tensors of {opened.name}, so transformers cannot be run on the same weights. "
            "Give recorded logits as the reference."
        )
    found = find_reference(folder if reference is None else reference, blueprint.model_type, trust)
    if decoding:
        return found.model_class, lambda: with_decoded_weights(found, opened, blueprint, decoding)
    return found.model_class, lambda: found.load(folder, torch.float32)


def _rearranged_by_mlx(opened: Source, blueprint: Blueprint) -> bool:
    tensors, plan = opened.match(blueprint)
    try:
        return is_from_mlx(tensors) and blueprint.planner.match(tensors, lambda parameters: "").fills != plan.fills
    except CheckpointError:
        return True


def _in_float32(module: torch.nn.Module) -> torch.nn.Module:
    """The module in float32 and in evaluation mode. If that needs a change, a copy is changed."""
    ready = all(p.dtype == torch.float32 for p in module.parameters()) and not any(m.training for m in module.modules())
    if ready:
        return module
    module = copy.deepcopy(module)
    for inner in module.modules():  # a cast to 16 bits also rounds the rotary frequencies, so they are made anew
        rounded = any(b.is_floating_point() and b.element_size() == 2 for b in inner.buffers(recurse=False))
        if rounded and hasattr(inner, "config") and not inner.state_dict():
            inner._buffers = type(inner)(inner.config).to(next(module.parameters()).device)._buffers
    return module.float().eval()


def _with_weights(module: torch.nn.Module, source: torch.nn.Module) -> torch.nn.Module:
    """The tensors are assigned, since copying would write a head of its own over the embedding that it is tied to."""
    state = {name: tensor.to("cpu", copy=True) for name, tensor in source.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module.float().eval()


def _tokens(model: Model, blueprint: Blueprint) -> list[int]:
    """With no tokenizer, the text's bytes stand in."""
    decoder = blueprint.decoder
    ids = model.tokenizer.encode(TEXT) if model.tokenizer else [byte % decoder.vocabulary for byte in TEXT.encode()]
    return ids[: min(MAX_TOKENS, decoder.context)]


def _recorded(path: Path, layers: int) -> tuple[list[int], Trace]:
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as cause:
        raise ReferenceUnavailable(f"{path} cannot be read as safetensors: {cause}") from None
    if not {"input_ids", "logits"} <= tensors.keys():
        raise ReferenceUnavailable(f"{path} must hold input_ids and logits, and may hold hidden_states.N from N = 0.")
    ids = tensors["input_ids"].squeeze(0)
    if ids.dim() != 1 or ids.is_floating_point():
        raise ReferenceUnavailable(f"{path}: input_ids must be one sequence of whole numbers.")

    def rows(name: str) -> Tensor:
        if tensors[name].shape[-2:-1] != ids.shape or tensors[name].shape[:-2].numel() != 1:
            raise ReferenceUnavailable(f"{path}: {name} must have one row for each of the {len(ids)} input_ids.")
        return tensors[name].reshape(len(ids), -1).float()

    taps = [Tap(None, "embedding"), *(Tap(layer, "output") for layer in range(layers - 1)), Tap(None, "final_norm")]
    names = {f"hidden_states.{index}": tap for index, tap in enumerate(taps)}
    return ids.tolist(), Trace(rows("logits"), {tap: rows(name) for name, tap in names.items() if name in tensors})
