"""The forward of a module up to its head."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from specloom.errors import RequestError
from specloom.training.architecture import Architecture
from specloom.training.dropout import NO_DROPOUT, Dropout
from specloom.training.images import FrozenTower
from specloom.training.interpreter import Interpreter
from specloom.training.losses import balancing_loss
from specloom.training.weights import ModuleWeights

# These would change the result. transformers' models pass over any other argument, and Trainer relies on that.
_REFUSED = ("cache", "past_key_values", "output_attentions", "pixel_values_videos", "input_features")


@dataclass
class HiddenOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    router_logits: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None
    attentions: None = None
    past_key_values: None = None


class Trunk(nn.Module):
    """All but the head, as `model` is in transformers. Names with no common prefix leave it outside the tree."""

    def __init__(self, architecture: Architecture, config: Any) -> None:
        super().__init__()
        self.architecture = architecture
        self.config = config
        self.tower: FrozenTower | None = None
        self.dropout_rates = Dropout.of(architecture.blueprint, text_config(config).to_dict())

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        holder: nn.Module | None = None,
        **others: Any,
    ) -> HiddenOutput:
        for name in _REFUSED:
            if others.get(name) is not None and others[name] is not False:
                raise RequestError(f"the trainable module takes no {name}.")
        architecture = self.architecture
        module = self if holder is None else holder
        ids = _ids(input_ids, inputs_embeds, architecture)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_router_logits is None:
            output_router_logits = getattr(text_config(self.config), "output_router_logits", False)
        if module.training:
            self.dropout_rates.require_applied()

        weights = ModuleWeights(architecture, module, architecture.trunk, ids.device, inputs_embeds)
        table = weights.tensor(architecture.layout.names(architecture.decoder.embedding.parameter)[0])
        place = None
        if others.get("pixel_values") is not None:
            if self.tower is None or inputs_embeds is not None:
                raise RequestError("the module takes no pixel_values without input_ids and a checkpoint's tower.")
            place = partial(self.tower.placed, others, table, architecture.decoder.vocabulary)
        sequences = architecture.sequences(ids, attention_mask, position_ids, place)
        program = architecture.program(sequences, taps=bool(output_hidden_states))
        if inputs_embeds is not None and architecture.reads_tokens(program):
            raise RequestError("this model reads the token ids in its layers too, so it needs input_ids.")
        dropout = self.dropout_rates if module.training else NO_DROPOUT
        interpreter = Interpreter.of(program, sequences, weights, table.dtype, dropout)
        interpreter.keeps_routers = bool(output_router_logits)
        hidden = interpreter.run()
        routers = interpreter.routers
        return HiddenOutput(
            hidden,
            tuple(interpreter.taps.values()) if output_hidden_states else None,
            tuple(logits for logits, _ in routers) or None,
            balancing_loss(routers, attention_mask) if routers else None,
        )


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True) if config.sub_configs else config


def _ids(input_ids: Tensor | None, inputs_embeds: Tensor | None, architecture: Architecture) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise RequestError("give one of input_ids and inputs_embeds.")
    if inputs_embeds is not None:
        width = architecture.decoder.embedding.width.size
        if inputs_embeds.dim() != 3 or inputs_embeds.shape[2] != width or not inputs_embeds.numel():
            raise RequestError(f"inputs_embeds must be [batch, length, {width}], not {list(inputs_embeds.shape)}.")
        return inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.int64)
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise RequestError("input_ids must be a tensor of whole numbers.")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise RequestError(f"input_ids must be [batch, length], not {list(input_ids.shape)}.")
    return input_ids
