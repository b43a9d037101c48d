"""Streaming a checkpoint into one GGUF file, which gets its name only when it is complete."""

import logging
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, LlamaFileType
from rich.console import Console
from rich.progress import Progress

from specloom.blocks.core.integers import Integers
from specloom.engine.execute.placement import in_units
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.gguf.export import Export, Layout, gguf_export
from specloom.engine.gguf.vocabulary import SAMPLING
from specloom.engine.load import tying
from specloom.engine.load.dtypes import declared_dtype, stored_dtype
from specloom.engine.load.loaded import TextSettings
from specloom.engine.load.opening import open_source
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.source import Source
from specloom.errors import CheckpointError, RequestError, ResourceError
from specloom.registry.factory import Blueprint
from specloom.registry.untying import untied
from specloom.tools.convert.conversion import Converted
from specloom.tools.convert.gguf_tokenizer import tokenizer_metadata
from specloom.tools.convert.gguf_types import TYPES, encode, fitting_type, size_of
from specloom.tools.convert.journal import locked
from specloom.weights.quantize.precision import STORAGE, Precision
from specloom.weights.text_files import user_path

UNFINISHED = ".unfinished"  # follows the target's name until the file is complete

_FILE_TYPES = {
    Type.F32: LlamaFileType.ALL_F32,
    Type.F16: LlamaFileType.MOSTLY_F16,
    Type.BF16: LlamaFileType.MOSTLY_BF16,
    Type.Q8_0: LlamaFileType.MOSTLY_Q8_0,
    Type.Q6_K: LlamaFileType.MOSTLY_Q6_K,
    Type.Q4_K: LlamaFileType.MOSTLY_Q4_K_S,
    Type.Q4_0: LlamaFileType.MOSTLY_Q4_0,
}

_log = logging.getLogger("specloom.conversion")


@plain_torch()
def convert_to_gguf(source: str | os.PathLike[str], target: str | os.PathLike[str], **given: Any) -> Converted:
    """The options are those of `load` that say what the model is. All that can be refused is, before any download."""
    options = LoadOptions.of(given)
    precision = options.precision
    _require_writable(precision)
    path = user_path(target)
    _require_absent(path)
    opened = open_source(source, None, options.revision, options.trust_remote_code, options.adapter)
    blueprint = opened.blueprint(options.spec, options.config_overrides)
    layout = Layout(blueprint)
    text = _text_metadata(opened, blueprint, options, layout)

    tensors, plan = opened.match(blueprint)
    if tying.head_differs(blueprint, tensors, plan):
        _log.warning("%s", tying.notice(opened))
        blueprint = untied(blueprint)
        layout = Layout(blueprint)
    export = gguf_export(blueprint, layout, tensors)
    dtype = declared_dtype(blueprint) or stored_dtype(tensors, plan)
    types = _choose_types(export, blueprint, precision, Type.BF16 if dtype == torch.bfloat16 else Type.F16)
    if any(stored.quantized for stored in tensors.stored.values()):
        _log.warning("The source is quantised. Its weights are decoded and rounded again, which adds to their error.")
    try:
        _write(path, export, text, types)
    except OSError as error:
        raise ResourceError(f"{target} cannot be written: {error.strerror}.") from None
    return Converted(str(precision), path.stat().st_size, True)


def _require_writable(precision: Precision) -> None:
    writable = [name for name, storage in STORAGE.items() if storage is None or storage in TYPES]
    for name in precision.formats.values():
        if name not in writable:
            raise RequestError(f"quantize: {name} is not written to GGUF. The formats are {', '.join(writable)}.")


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise RequestError(f"{path} exists already. Delete it, or give another target.")


def _text_metadata(source: Source, blueprint: Blueprint, options: LoadOptions, layout: Layout) -> dict[str, Any]:
    """The tokenizer, chat template, end tokens and sampling defaults."""
    text = TextSettings.of(source, blueprint, options)
    rows = blueprint.decoder.vocabulary
    if text.refusal:
        raise CheckpointError(text.refusal)
    if text.tokenizer is None:
        _log.warning("%s has no tokenizer, so the file will take only token ids.", source.name)
        return {"tokenizer.ggml.model": "none", f"{layout.architecture}.vocab_size": rows}
    name = os.path.basename(os.path.abspath(source.name)).removesuffix(".gguf")
    rows = layout.metadata.get(f"{layout.architecture}.vocab_size_unpadded", rows)
    metadata = tokenizer_metadata(text.tokenizer, rows, text.end_tokens, name)
    for key, option in SAMPLING.items():
        is_given = source.generation_config.get(option) is not None or option == "temperature"
        if is_given and (value := getattr(text.defaults, option)):
            metadata[f"general.sampling.{key}"] = value if option == "top_k" else float(value)
    return metadata


def _choose_types(export: Export, blueprint: Blueprint, precision: Precision, usual: Type) -> dict[str, Type]:
    """By tensor. One that holds several parameters takes the finest of their types."""
    wanted = dict(precision.wanted(blueprint.decoder))
    bands = [parameter for parameter in blueprint.decoder.weights.parameters if parameter.band in wanted]
    storages = {(parameter.place, parameter.role): wanted[parameter.band] for parameter in bands if parameter.band}
    default = STORAGE[precision.formats.get("default", "exact")]
    if isinstance(default, torch.dtype):  # it also serves the matrices that a plan leaves alone
        (usual,) = TYPES[default]
    types = {}
    misfits = []
    for tensor in export.tensors:
        if tensor.exact:
            types[tensor.name] = Type.I32 if any(isinstance(part, Integers) for part in tensor.parts) else Type.F32
            continue
        asked = [storages.get((part.place, part.role)) for part in tensor.parts]
        kinds = [fitting_type(storage, tensor.shape[-1]) if storage else usual for storage in asked]
        if None in kinds:
            misfits.append(tensor.name)
        types[tensor.name] = max((usual if kind is None else kind for kind in kinds), key=_width, default=usual)
    for remark in precision.remarks(blueprint.decoder):
        _log.warning("%s", remark)
    if misfits:
        message = "%d tensors, such as %s, stay in %s: their rows are not whole blocks of 32."
        _log.warning(message, len(misfits), misfits[0], usual.name)
    return types


def _width(kind: Type) -> int:
    return size_of(kind, gguf.QK_K)


def _write(path: Path, export: Export, text: Mapping[str, Any], types: Mapping[str, Type]) -> None:
    writer = gguf.GGUFWriter(None, export.architecture)
    sizes: Counter[Type] = Counter()
    weights: Counter[Type] = Counter()
    for tensor in export.tensors:
        kind = types[tensor.name]
        size = size_of(kind, math.prod(tensor.shape))
        writer.add_tensor_info(tensor.name, tensor.shape, None, size, kind)
        sizes[kind] += size
        weights[kind] += math.prod(tensor.shape)
    writer.add_type("model")
    writer.add_file_type(_FILE_TYPES[max(weights.keys() - {Type.I32}, key=lambda kind: (weights[kind], kind))])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in {**export.metadata, **text}.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)
            continue
        is_count = type(value) is int and value >= 0 and key != "general.sampling.top_k"
        writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))

    console = Console(stderr=True)
    with (
        _unfinished(path, sizes.total()) as unfinished,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        bar = progress.add_task("Converting", total=sizes.total())
        writer.open_output_file(unfinished)
        assert writer.fout
        with writer.fout[0] as file:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.write_padding(file, file.tell())
            for tensor in export.tensors:
                for rows in tensor.rows():  # the writer's own method needs a whole tensor in memory
                    progress.advance(bar, file.write(encode(rows, types[tensor.name], tensor.name).numpy().data))
                writer.write_padding(file, file.tell())
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _unfinished(path: Path, size: int) -> Iterator[Path]:
    """A file that becomes `path` if all goes well, and is deleted if not. One that a killed run left is reused."""
    unfinished = path.with_name(path.name + UNFINISHED)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished.touch()
    with locked(unfinished):
        try:
            _require_absent(path)
            if size > (free := shutil.disk_usage(path.parent).free + unfinished.stat().st_size):
                raise ResourceError(
                    f"{path} needs {in_units(size)} of disk space, but {in_units(free)} is free. "
                    "Make room, or give a target on another disk."
                )
            yield unfinished
            _require_absent(path)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise
        unfinished.replace(path)
