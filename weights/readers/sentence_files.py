"""The files in which sentence-transformers says how a model's hidden states become a vector."""

import glob
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.messages import dotted
from specloom.weights.readers import hub
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.pickle_files import read_pickles
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from specloom.weights.tensors import Tensors
from specloom.weights.text_files import MAX_JSON_BYTES, read_text

MODULES = "modules.json"
SETTINGS_FILES = (MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Stage = Callable[[Tensor], Tensor]  # on [texts, width]
T = TypeVar("T")

# Older files have a flag for each mode. Several are joined in this order.
_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Stage] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


class _Module(BaseModel):
    path: str
    type: str


class _Text(BaseModel):
    max_seq_length: Annotated[int, Field(ge=1)] | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[str, Any] = {}
    processing_kwargs: Annotated[dict[str, Any], Field(max_length=0)] | None = None


class _Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, Field(ge=1)] | None = None


class _Pooling(BaseModel, extra="allow"):
    pooling_mode: Annotated[list[Mode], BeforeValidator(lambda own: [own] if isinstance(own, str) else own)] = []
    include_prompt: bool = True


class _OnVectors(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OnVectors):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


@dataclass(frozen=True)
class SentenceSettings:
    modes: Sequence[str]
    stages: Sequence[Stage] = ()
    pools_prompt: bool = True
    longest: int | None = None  # tokens
    lower_case: bool = False
    as_chat: bool = False  # whether a text is a user's message, and its prompt a system message
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None


def default_settings(config: Mapping[str, Any]) -> SentenceSettings:
    """For a checkpoint with no such files, as sentence-transformers treats one."""
    classes = config.get("architectures")
    is_causal = isinstance(classes, list) and classes and str(classes[0]).endswith("ForCausalLM")
    return SentenceSettings(["lasttoken" if is_causal else "mean"])


def read_settings(checkpoint: Checkpoint, width: int) -> SentenceSettings:
    """`width` is that of the hidden states."""
    folder = checkpoint.folder
    modules = _modules(checkpoint)
    kinds = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_") else module.type for module in modules
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise CheckpointError(
            f"{folder / MODULES} lists {', '.join(kinds):.200}. Only these are implemented: a Transformer at the top "
            "of the folder, then Pooling, then any Dense and Normalize."
        )
    pooling = _read(folder / modules[1].path / "config.json", _Pooling)
    modes = pooling.pooling_mode or [mode for flag, mode in _FLAGS.items() if getattr(pooling, flag, False)] or ["mean"]
    width *= len(modes)
    stages: list[Stage] = []
    for module, kind in zip(modules[2:], kinds[2:], strict=True):
        if kind == "Dense":
            stage, width = _dense(folder / module.path, width)
            stages.append(stage)
        else:
            _optional(folder / module.path, "config.json", _OnVectors)
            stages.append(F.normalize)
    text = _optional(folder, "sentence_*_config.json", _Text)
    own = _optional(folder, "config_sentence_transformers.json", _Prompts)
    prompts = {name: prompt or "" for name, prompt in own.prompts.items()}
    return SentenceSettings(
        modes,
        stages,
        pooling.include_prompt,
        text.max_seq_length,
        text.do_lower_case,
        "message" in text.modality_config,
        prompts,
        prompts.get(own.default_prompt_name or "", ""),
        own.truncate_dim,
    )


def file_patterns(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Of all the files that `read_settings` may read."""
    return (*SETTINGS_FILES, *_inner_patterns(_modules(checkpoint))) if checkpoint.has(MODULES) else ()


def _modules(checkpoint: Checkpoint) -> list[_Module]:
    """A hub model's files for them are fetched too."""
    modules = _read(checkpoint.folder / MODULES, list[_Module])
    for path in (PurePosixPath(module.path) for module in modules):
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{checkpoint.folder / MODULES} names {path}, which lies outside the model's folder.")
    if checkpoint.on_hub:
        hub.download_or_cached(checkpoint.name, checkpoint.revision, _inner_patterns(modules), nested=True)
    return modules


def _inner_patterns(modules: Sequence[_Module]) -> list[str]:
    return [f"{glob.escape(module.path)}/{name}" for module in modules if module.path for name in _MODULE_FILES]


def _dense(folder: Path, width: int) -> tuple[Stage, int]:
    """With the width of its output."""
    config = _read(folder / "config.json", _Dense)
    activation = _ACTIVATIONS.get(config.activation_function.rpartition(".")[2])
    if activation is None:
        raise CheckpointError(f"{folder}: the activation {config.activation_function:.100} is not implemented.")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (config.out_features, width)}
    if config.bias:
        shapes["linear.bias"] = (config.out_features,)
    if config.use_residual and width != config.out_features:
        shapes["residual.weight"] = shapes["linear.weight"]
    pickled = folder / "pytorch_model.bin"
    if pickled.exists() and not (folder / "model.safetensors").exists():
        tensors: Tensors = read_pickles([pickled], str(folder))
    else:
        tensors = SafetensorsFiles([folder / "model.safetensors"], str(folder))
    if (stored := {name: own.shape for name, own in tensors.stored.items()}) != shapes:
        raise CheckpointError(f"{folder} holds {stored!s:.200}, but its config.json and the model need {shapes}.")
    held = {
        name: tensors.read(name, 0, torch.Size(shape).numel()).to(torch.float32, copy=True).view(shape)
        for name, shape in shapes.items()
    }

    def stage(x: Tensor) -> Tensor:
        out = activation(F.linear(x, held["linear.weight"], held.get("linear.bias")))
        if not config.use_residual:
            return out
        return out + (F.linear(x, held["residual.weight"]) if "residual.weight" in held else x)

    return stage, config.out_features


def _optional(folder: Path, pattern: str, kind: type[T]) -> T:
    return next((_read(path, kind) for path in sorted(folder.glob(pattern))), kind())


def _read(path: Path, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_json(read_text(path, MAX_JSON_BYTES, CheckpointError))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        parts = (f"{path} is damaged, or asks for what is not implemented", dotted(error["loc"]), error["msg"])
        raise CheckpointError(f"{': '.join(filter(None, parts))}.") from None
