"""The submodules that are not leaves. Each holds tensors or other submodules, and runs a part of the trace."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from specloom.errors import RequestError

Run = Callable[[Tensor], Tensor]


class Part(nn.Module):
    """The model passes `run`, which is the part of its trace that this submodule stands for.

    `alone` computes it with no model around it, as `model.norm(x)` asks.
    """

    alone: Callable[["Part", Tensor], Tensor] | None = None

    def forward(self, hidden_states: Tensor, run: Run | None = None) -> Tensor:
        if run:
            return run(hidden_states)
        if self.alone is None:
            raise RequestError("this submodule runs only within its model. To see its values, register a forward hook.")
        return self.alone(self, hidden_states)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self.named_parameters(recurse=False))


class Norm(Part):
    pass


class DecoderLayer(Part):
    """FSDP wraps these, and transformers switches their checkpointing."""

    gradient_checkpointing = False
    _gradient_checkpointing_func: Callable[..., Any]


def unwrapped(module: Any) -> Any:
    """The submodule within any wrappers of PEFT's, FSDP's or torch's checkpointing."""
    if copies := module._modules.get("modules_to_save"):
        active = [] if module.disable_adapters else [copies[name] for name in module.active_adapters if name in copies]
        return unwrapped(active[0] if active else module.original_module)
    for name in ("base_layer", "token_adapter", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module
