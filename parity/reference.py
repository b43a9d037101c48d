"""The model that a spec is compared with."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_model
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from specloom.errors import ConfigError, SpecloomError, did_you_mean
from specloom.registry import discovery
from specloom.registry.spec import resolve
from specloom.registry.unknown import generating_classes, out_of_scope
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.text_files import read_json

MAX_TENSOR = 2**23  # elements of one tensor of a test model
CANNOT_RUN = "the reference cannot run it"

# Tables that follow from the config, though a model may save them. Random ones would contradict each other.
_COMPUTED = ("inv_freq", "slope_rate", "query_decay", "key_decay", "diagonal_decay")


class ReferenceUnavailable(SpecloomError):
    """There is nothing to compare with. That is never a pass."""


@dataclass(frozen=True)
class Reference:
    model_class: Any
    config_class: Any
    sample: Mapping[str, Any] = field(default_factory=dict)  # the config of the model that it came from
    argument: str | None = None  # how a command line names it, where it is not the spec's own type

    @property
    def name(self) -> str:
        return class_name(self.model_class)

    def config(self, values: Mapping[str, Any]) -> Any:
        return self.config_class.from_dict(copy.deepcopy(dict(values)))

    def skeleton(self, values: Mapping[str, Any]) -> Any:
        """The model on the meta device, which has shapes and no values."""
        with torch.device("meta"):
            return self.model_class(self.config(values))

    def build(self, values: Mapping[str, Any], seed: int, dtype: torch.dtype = torch.float32) -> Any:
        """A float32 model whose every parameter is random, and exact in `dtype`."""
        config = self.config(values)
        if isinstance(config, transformers.PreTrainedConfig):
            config._experts_implementation = "eager"
            config._attn_implementation = "eager"
        with torch.random.fork_rng([]), register_module_parameter_registration_hook(_refuse_large):
            module = self.model_class(config).float().eval()
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and not name.endswith(_COMPUTED):
                tensor.copy_(_random_like(name, tensor, generator).to(dtype))
        for owner in module.modules():
            _fill_row_tables(owner, generator)
        return module

    def runs(self, values: Mapping[str, Any]) -> bool:
        try:
            return bool(logits_of(self.build(values, 0), [0, 1, 2]).isfinite().all())
        except Exception:
            return False

    def load(self, folder: Path, dtype: torch.dtype) -> Any:
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
        options["config"] = self.config(read_json(folder / "config.json", ConfigError))  # some types borrow a class
        module, report = self.model_class.from_pretrained(folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ReferenceUnavailable(f"{self.name} finds no {missing[0]} in {folder}, and would make one up.")
        return module.eval()


def class_name(model_class: type) -> str:
    module = model_class.__module__
    if module.startswith("transformers_modules."):
        return f"{module.rpartition('.')[2]}.{model_class.__qualname__}"
    return f"{'transformers' if module.startswith('transformers.') else module}.{model_class.__qualname__}"


def find_reference(
    reference: Any, model_type: str, trust_remote_code: bool = False, encoder: bool = False
) -> Reference:
    """From nothing (the stock class of `model_type`), a type, a folder, a hub id, a class or a module."""
    if reference is None:
        return stock_reference(model_type, encoder)
    if isinstance(reference, Reference):
        return reference
    if isinstance(reference, torch.nn.Module) and hasattr(getattr(reference, "config", None), "to_dict"):
        config: Any = reference.config
        return Reference(type(reference), type(config), config.to_diff_dict())
    if isinstance(reference, type) and hasattr(getattr(reference, "config_class", None), "from_dict"):
        return Reference(reference, reference.config_class)  # type: ignore[attr-defined]
    if isinstance(reference, str) and not os.path.exists(reference) and "/" not in reference:
        stock = stock_reference(reference)
        return Reference(stock.model_class, stock.config_class, argument=reference)
    if isinstance(reference, str | os.PathLike):
        return checkpoint_reference(Checkpoint(reference, code=trust_remote_code), trust_remote_code)
    raise ReferenceUnavailable(
        f"{reference!r:.60} cannot be a reference. Give a model type, a folder, a hub id, "
        "a model class that has a config_class, or a module that has a config."
    )


def stock_reference(model_type: str, encoder: bool = False) -> Reference:
    """That of an `encoder`, or of a type whose spec is one, has no head. Its hidden states stand for the logits."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise ReferenceUnavailable(
            f'transformers {transformers.__version__} has no model type "{model_type}".'
            f"{did_you_mean(model_type, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)} "
            "Upgrade it, or name a model that has its own code with --reference."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    if reason := out_of_scope(model_type, {}):
        source = discovery.find(model_type)
        if encoder or (source and not resolve(source).has_head):
            return Reference(transformers.MODEL_MAPPING[config_class], config_class)
        raise ReferenceUnavailable(reason)
    # For a wrapper type the causal class may be the text model alone, which saves other names.
    for name in generating_classes(model_type):
        try:
            model_class = getattr(transformers, name)
        except Exception as cause:
            raise ReferenceUnavailable(f"the reference for {model_type} cannot be imported: {cause}") from cause
        own = model_class.config_class
        if own is config_class or not config_class.sub_configs or "text_config" in own.sub_configs:
            return Reference(model_class, config_class)
    raise ReferenceUnavailable(f"transformers has no decoder-only language model of the type {model_type}.")


def checkpoint_reference(checkpoint: Checkpoint, trust_remote_code: bool) -> Reference:
    config = checkpoint.config()
    own = config.get("auto_map") or {}
    model_type = str(config.get("model_type"))
    target = own.get("AutoModelForCausalLM") if isinstance(own, dict) else None
    if target and not trust_remote_code:
        message = (
            f"{checkpoint.name} has its own modeling code ({target}). Read it, then pass --trust-remote-code to run it."
        )
        if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            message += f" To compare with the stock class instead, pass --reference {model_type}."
        raise ReferenceUnavailable(message)
    if not target:
        found = stock_reference(model_type)
        return Reference(found.model_class, found.config_class, config, checkpoint.name)
    try:
        model_class = get_class_from_dynamic_module(target, checkpoint.folder)
        config_class = model_class.config_class or get_class_from_dynamic_module(own["AutoConfig"], checkpoint.folder)
    except Exception as cause:
        raise ReferenceUnavailable(
            f"the modeling code of {checkpoint.name} cannot be imported under transformers "
            f"{transformers.__version__}: {brief(cause)}\nIf it needs another release, record its outputs there "
            "in a safetensors file, and pass that to `check --parity` as --reference."
        ) from cause
    return Reference(model_class, config_class, config, checkpoint.name)


def logits_of(module: Any, ids: Sequence[int], **inputs: Any) -> Tensor:
    """The uncached, unpadded pass: [tokens, vocabulary]."""
    tokens = torch.tensor([ids], device=next(module.parameters()).device)
    with torch.no_grad():
        if inputs:
            out = module(input_ids=tokens, use_cache=False, **inputs)
        else:
            out = _text_pass(module, tokens) if isinstance(module, transformers.PreTrainedModel) else module(tokens)
    if not isinstance(out, Tensor):
        out = out.logits if hasattr(out, "logits") else out[0]
    return out[0].cpu()


def _text_pass(module: Any, tokens: Tensor) -> Any:
    """Some wrappers refuse to run without an image. They hold a whole language model, which runs."""
    try:
        return module(input_ids=tokens, use_cache=False)
    except (TypeError, ValueError) as error:
        held = [child for child in module.children() if isinstance(child, transformers.GenerationMixin)]
        if not held or "pixel_values" not in str(error):
            raise
    return held[0](input_ids=tokens, use_cache=False)


def save(module: Any, folder: Path, **options: Any) -> None:
    """Writes the weights alone."""
    if not hasattr(module, "save_pretrained"):
        save_model(module, str(folder / "model.safetensors"))
        return
    module.generation_config = transformers.GenerationConfig()
    module.save_pretrained(folder, **options)
    (folder / "generation_config.json").unlink(missing_ok=True)


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextmanager
def quietly() -> Iterator[None]:
    """Silence logs, warnings and progress bars. Tiny random configs make transformers warn at length."""
    names = ("transformers", "specloom.loading", "specloom.specs", "specloom.conversion")
    levels = {log: log.level for log in map(logging.getLogger, names)}
    bars = transformers.logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for log in levels:
            log.setLevel(logging.CRITICAL)
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)
            if bars:
                transformers.logging.enable_progress_bar()


def _refuse_large(module: torch.nn.Module, name: str, parameter: Tensor | None) -> None:
    if parameter is not None and parameter.numel() > MAX_TENSOR:
        raise MemoryError(f"{type(module).__name__}.{name} of {list(parameter.shape)} is too large for a test model")


def _fill_row_tables(owner: torch.nn.Module, generator: torch.Generator) -> None:
    """A blank table of integers beside a weight picks rows of that weight, as a router's table picks experts."""
    weight = getattr(owner, "weight", None)
    for table in owner.buffers(recurse=False):
        if isinstance(weight, Tensor) and table.dim() == 2 and table.dtype == torch.int64 and not table.any():
            table.copy_(torch.randint(len(weight), table.shape, generator=generator))


def _random_like(name: str, tensor: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(tensor.shape, generator=generator)
    if tensor.dim() == 0 and name.endswith(("_min", "_max")):  # a bound, which must leave most values alone
        return (0.7 + noise.abs()) * (1 if name.endswith("_max") else -1)
    if (tensor == 1).all():  # a gain
        return 1 + 0.3 * noise
    return noise / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else 0.4 * noise
