"""A spec as a transformers model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from specloom.errors import RequestError
from specloom.registry.config.overrides import overridden
from specloom.registry.export.picture import picture
from specloom.training.architecture import Architecture
from specloom.training.forward import Trunk, text_config
from specloom.training.interpreter import run_part
from specloom.training.losses import next_token_loss, z_loss
from specloom.training.parts import DecoderLayer
from specloom.training.saving import Provenance, save
from specloom.training.states import in_own_layout
from specloom.training.tree import grow


@dataclass
class Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    attentions: None = None
    past_key_values: None = None


class SpecForCausalLM(PreTrainedModel, GenerationMixin):
    """Made by `specloom.module`."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _no_split_modules = ("DecoderLayer",)

    def __init__(
        self, config: Any, architecture: Architecture, tensors: Mapping[str, Tensor], skeleton: Any = None
    ) -> None:
        config._attn_implementation = "sdpa"
        config._experts_implementation = "eager"
        super().__init__(config)
        trunk = Trunk(architecture, config)
        self._trunks = [trunk]  # in a list, so that it is a submodule only under its own name
        self.base_model_prefix = "" if "." in architecture.trunk else architecture.trunk
        self.provenance = Provenance(config.to_dict())
        self.loss_function = next_token_loss
        self._tied_weights_keys = dict(architecture.layout.tied)
        grow(self, architecture, tensors, trunk, skeleton)
        self.post_init()
        config.keys_to_ignore_at_inference = ["hidden_states", "aux_loss", "router_logits"]
        self.provenance.config["keys_to_ignore_at_inference"] = config.keys_to_ignore_at_inference
        self.register_load_state_dict_pre_hook(_rename)

    @property
    def architecture(self) -> Architecture:
        return self._trunks[0].architecture

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Output | tuple[Any, ...]:
        """As in transformers. Each sequence's positions count from its first real token."""
        architecture = self.architecture
        trunk = self.get_submodule(architecture.trunk) if architecture.trunk else self._trunks[0]
        inner = trunk(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            output_hidden_states=output_hidden_states,
            output_router_logits=output_router_logits,
            **(kwargs if architecture.trunk else {**kwargs, "holder": self}),
        )
        hidden = inner.last_hidden_state
        if isinstance(logits_to_keep, Tensor) or logits_to_keep:
            hidden = hidden[:, logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)]
        logits = run_part(architecture, architecture.decoder.head, self, "", hidden)
        rules = architecture.blueprint.spec.schema.training
        weight = self._loss_weight(rules.balance)
        aux_loss = None if weight is None else inner.aux_loss
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
            if weight is not None and aux_loss is not None:
                loss = loss + weight * aux_loss
            if z_weight := self._loss_weight(rules.z_loss):
                loss = loss + z_weight * z_loss(logits, attention_mask)
        output = Output(loss, logits, inner.hidden_states, aux_loss, inner.router_logits)
        return output.to_tuple() if return_dict is False else output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """It keeps no cache, so each token costs a whole forward. `specloom.load(module)` is the fast way."""
        return super().generate(*args, **{**kwargs, "use_cache": False})

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule(self._table_path())

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.set_submodule(self._table_path(), value)

    def get_output_embeddings(self) -> nn.Module | None:
        path = self._head_path()
        return self.get_submodule(path) if path and path != self._table_path() else None

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.set_submodule(self._head_path(), new_embeddings)

    def get_decoder(self) -> nn.Module:
        return self.get_submodule(self.architecture.trunk)

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        return dict(self._tied_weights_keys)

    def initialize_weights(self) -> None:
        """They have their values already."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        old = self.architecture
        vocabulary = old.decoder.embedding.vocabulary
        for parameter in old.decoder.weights.parameters:
            if vocabulary in parameter.axes and parameter.role not in ("embedding", "head"):
                name = old.layout.names(parameter)[0]
                raise RequestError(f"the vocabulary cannot be resized, since {name} also has a row for each token.")
        table = super().resize_token_embeddings(*args, **kwargs)
        scope = old.blueprint.scope
        state = self.state_dict()
        stored = {name: replace(own, shape=tuple(state[name].shape)) for name, own in old.layout.stored.items()}
        config = overridden(scope.outer, {"vocab_size": len(table.weight)}, scope.spec)
        self._trunks[0].architecture = Architecture(scope.spec, config, scope.origin, stored)
        return table

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        max_shard_size: int | str = "50GB",
        **kwargs: Any,
    ) -> None:
        """An earlier checkpoint in the folder stays whole until this one is."""
        if getattr(self, "_hf_peft_config_loaded", False):  # `add_adapter` was called, so only the adapter is saved
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
            return
        for name in ("push_to_hub", "variant", "distributed_checkpoint"):
            if kwargs.get(name):
                raise RequestError(f"save_pretrained takes no {name} for this module.")
        state = self.state_dict() if state_dict is None else state_dict
        # Under FSDP every rank takes part in gathering a tensor.
        state = {name: own.full_tensor().cpu() if hasattr(own, "full_tensor") else own for name, own in state.items()}
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if is_main_process and is_first:
            save(self, state, save_directory, max_shard_size, kwargs.get("save_original_format", True))

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        raise RequestError("call specloom.module(folder) to open a checkpoint as a trainable module.")

    def _set_gradient_checkpointing(self, *args: Any, every_n_layers: int = 1, **kwargs: Any) -> None:
        super()._set_gradient_checkpointing(*args, **kwargs)
        for index, layer in enumerate(each for each in self.modules() if isinstance(each, DecoderLayer)):
            layer.gradient_checkpointing &= index % every_n_layers == 0

    def _get_name(self) -> str:
        """Trainer shifts the labels for a smoothed loss only if this is the name of one of its causal models."""
        name: str = next(iter(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
        return name

    def __repr__(self) -> str:
        return type(self).__name__ + str(super().__repr__()).removeprefix(self._get_name())

    def _repr_svg_(self) -> str:
        return picture(self.architecture.blueprint)

    def _loss_weight(self, key: str | None) -> float | None:
        found = text_config(self.config)
        for step in key.split(".") if key else ():
            found = found.get(step) if isinstance(found, Mapping) else getattr(found, step, None)
        return found if isinstance(found, int | float) else None

    def _table_path(self) -> str:
        architecture = self.architecture
        return architecture.layout.names(architecture.decoder.embedding.parameter)[0].rpartition(".")[0]

    def _head_path(self) -> str:
        parameters = self.architecture.parameters[self.architecture.decoder.head.weight]
        return self.architecture.layout.names(parameters[-1])[0].rpartition(".")[0]


def _rename(module: SpecForCausalLM, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Trainer resumes by loading a saved file, whose names may differ from those in memory."""
    given = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
    if renamed := in_own_layout(module.architecture, given):
        for name in given:
            del state[prefix + name]
        state.update({prefix + name: tensor for name, tensor in renamed.items()})
