"""Fresh weights from which training can start."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Parameter
from specloom.training.architecture import Architecture

DEVIATION = 0.02  # of a matrix's entries, unless the config has an `initializer_range`

Draw = Callable[[Tensor], Tensor]  # from values that are uniform between 0 and 1


def _log_rate(uniform: Tensor) -> Tensor:
    return (1 + 15 * uniform).log()


def _step_bias(uniform: Tensor) -> Tensor:
    """Its softplus is a step from 0.001 to 0.1, so that a state remembers over many lengths."""
    return (0.001 * 100**uniform).expm1().log()


def _between(low: float, high: float) -> Draw:
    return lambda uniform: low + (high - low) * uniform


# Small weights, by role or by (block, role). Any other is a gain, and starts at 1.
_DRAWS: dict[str | tuple[str, str], Draw] = {
    "log_rate": _log_rate,
    "step_bias": _step_bias,
    "decay_bias": _step_bias,
    "conv": _between(-0.5, 0.5),
    "channel_conv": _between(-0.5, 0.5),
    **dict.fromkeys(("lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2"), _between(-0.1, 0.1)),
    ("decaying_average", "log_rate"): _between(-5.0, 3.0),
    ("gated_lru", "rate"): _between(-9.0, -4.3),
}
_CONSTANTS: dict[str | tuple[str, str], float] = {
    **dict.fromkeys(("sinks", "bonus", "offset", "query", "carry"), 0.0),
    ("hyper_connections", "scale"): 0.01,
    ("importance_attention", "rate"): 0.0,
    ("interpolation", "rate"): 0.05,
    ("xielu_mlp", "above"): 0.2,
    ("xielu_mlp", "below"): -1.05,
    ("xielu_mlp", "slope"): 0.5,
    ("xielu_mlp", "ceiling"): -1e-6,
}
_BY_ENDING = {"_bias": 0.0, "_shift": 0.0, "_mix": 0.5}


class FreshWeights:
    def __init__(self, architecture: Architecture, seed: int) -> None:
        self._constants = architecture.constants
        self._generator = torch.Generator("cpu").manual_seed(seed)
        given = architecture.blueprint.scope.inner.get("initializer_range")
        self._deviation = given if isinstance(given, float) and 0 < given < math.inf else DEVIATION

    def read(self, parameter: Parameter, index: int, rows: range) -> Tensor:
        if isinstance(parameter, Integers):
            (values,) = (values for array, values in self._constants.items() if array is parameter.handle)
            return values.flatten()[rows.start : rows.stop, None]
        out = torch.empty(len(rows), parameter.columns.size if parameter.columns else 1, dtype=torch.float32)
        keys = [(parameter.place.block or "", parameter.role), parameter.role]
        if parameter.kind == "bias":
            if parameter.role == "step" and parameter.place.block != "state_space":  # it is then the steps' only bias
                return _step_bias(out.uniform_(generator=self._generator))
            return out.zero_()
        for key in () if parameter.band else keys:
            if key in _DRAWS:
                return _DRAWS[key](out.uniform_(generator=self._generator))
            if key in _CONSTANTS:
                return out.fill_(_CONSTANTS[key])
        if parameter.columns:
            return out.normal_(std=self._deviation, generator=self._generator)
        by_ending = (value for ending, value in _BY_ENDING.items() if parameter.role.endswith(ending))
        return out.fill_(next(by_ending, 1.0 - parameter.plus))
