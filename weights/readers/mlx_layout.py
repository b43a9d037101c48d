"""Where mlx-lm keeps the tensors of every family. A spec's `weights.mlx` has what it does to one alone."""

from collections.abc import Iterator
from dataclasses import replace

from specloom.blocks.core.parameters import Parameter
from specloom.weights.mapping.names import Candidate, WeightMap
from specloom.weights.mapping.plan import Planner
from specloom.weights.readers.quantized.checkpoint import QuantizedTensors
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from specloom.weights.tensors import Tensors

WITHIN = ("language_model",)  # where a multimodal model has its text model
TOWERS = ("vision_*", "audio_*", "embed_vision.*", "embed_audio.*", "multi_modal_projector.*")

_STACKS = ("switch_mlp", "experts", "experts.switch_glu")
_STACKED = {"gate": ["gate_proj"], "up": ["up_proj", "fc1"], "down": ["down_proj", "fc2"]}
_LATENT = "kv_b_proj.weight"


def is_from_mlx(tensors: Tensors) -> bool:
    """Its files say so. Some of the quantised ones do not, but their codes are like no other maker's."""
    if isinstance(tensors, QuantizedTensors):
        return tensors.has_layout("mlx") or is_from_mlx(tensors.files)
    return isinstance(tensors, SafetensorsFiles) and any(
        own.get("format") == "mlx" for own in tensors.metadata.values()
    )


class MlxPlanner(Planner):
    def __init__(self, by_spec: Planner, weights: WeightMap, tensors: Tensors) -> None:
        super().__init__(by_spec.parameters, weights)
        # mlx-lm changes values as it turns the convolutions, and changes them on loading a file in which it has not.
        convolutions = (stored for name, stored in tensors.stored.items() if name.endswith("conv1d.weight"))
        self._changed = all(stored.shape[-1:] == (1,) for stored in convolutions)

    def ways(self, parameter: Parameter) -> Iterator[Candidate]:
        changed = self._changed and parameter.kind == "weight"  # it leaves biases as they are
        for way in super().ways(parameter):
            way = replace(way, transpose=False, changes=way.changes if changed else {})
            if parameter.stack and parameter.role in _STACKED:
                yield from _stacks(parameter, way)
            if way.name.endswith(_LATENT):
                yield _latent_half(parameter, way)
            yield way


def _stacks(parameter: Parameter, way: Candidate) -> Iterator[Candidate]:
    """Each role of the experts is one stack."""
    module, found, _ = way.name.rpartition(".experts.")
    module = module if found else way.name.removesuffix(f".{parameter.kind}").rpartition(".")[0]
    for stack in _STACKS:
        for name in _STACKED[parameter.role]:
            yield Candidate(f"{module}.{stack}.{name}.{parameter.kind}", (parameter.role,), where=way.where)


def _latent_half(parameter: Parameter, way: Candidate) -> Candidate:
    """Latent attention's keys and values are apart, with a matrix for each head. Those of the keys are transposed."""
    is_keys = parameter.role == way.roles[0]
    name = way.name.removesuffix(_LATENT) + ("embed_q.weight" if is_keys else "unembed_out.weight")
    rows = parameter.rows
    shape = (rows.count, -1, rows.unit) if is_keys else (rows.count, rows.unit, -1)
    return Candidate(name, (parameter.role,), transpose=is_keys, where=way.where, shape=shape)
