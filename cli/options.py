"""Arguments and options that several commands share."""

import json
import os
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, Option

from specloom.errors import RequestError

_PYTHON = {"None": "null"}  # True and False are understood already

_MODEL = "Model"
_DEVICE = "Device and precision"
_MEMORY = "Memory"
_SPEED = "Speed"


def flag(panel: str, metavar: str | None, help: str, *names: str, min: int | None = None) -> Any:
    """An option that --help lists under `panel`. A switch has no `metavar`.

    A switch that is on by default is listed by its --no- flag, so its `help` says what turning it off does.
    """
    return Option(*names, help=help, metavar=metavar, min=min, rich_help_panel=panel)


ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="Name a folder, a .gguf file or a hub id, as in org/repo or org/repo:Q4_K_M.")
]
Spec = Annotated[
    str | None, flag(_MODEL, "SPEC", "Use this spec file or model type in place of the one that the config names.")
]
Tokenizer = Annotated[
    str | None, flag(_MODEL, "SOURCE", "Use the tokenizer in this folder, file or hub model in place of the model's.")
]
Adapter = Annotated[str | None, flag(_MODEL, "SOURCE", "Merge the PEFT LoRA in this folder or hub model.")]
_Mmproj = Annotated[
    str | None, flag(_MODEL, "FILE", "Take a GGUF model's vision tower from this file, not from the one beside it.")
]
Revision = Annotated[str | None, flag(_MODEL, "NAME", "Use this branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[
    bool, flag(_MODEL, None, "Let the checkpoint's own Python code run.", "--trust-remote-code")
]
Overrides = Annotated[
    list[str] | None, flag(_MODEL, "KEY=VALUE", "Change a value of the config. This flag may be repeated.", "--set")
]

Dtype = Annotated[str, flag(_DEVICE, "TYPE", "Compute in float32, bfloat16 or float16. auto follows the checkpoint.")]
Device = Annotated[str, flag(_DEVICE, "DEVICE", "Run on cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Backend = Annotated[str, flag(_DEVICE, "NAME", "Use the reference, cpu or triton kernels. auto takes the fastest.")]
QUANTIZE_HELP = "Quantise the weights to int8, int4, fp8 or nvfp4, or by role, as in experts=int4,head=int8."
_Quantize = Annotated[str | None, flag(_DEVICE, "PLAN", QUANTIZE_HELP)]
_TensorParallel = Annotated[
    int | None, flag(_DEVICE, "N", "Shard the model over N ranks. Under torchrun, the default is all of its ranks.")
]

_Memory = Annotated[
    str | None, flag(_MEMORY, "SIZE", "Keep the weights, KV cache and workspace within this size, as in 10GiB.")
]
_MaxContext = Annotated[int | None, flag(_MEMORY, "N", "Limit a sequence to N tokens.")]
_MaxBatchTokens = Annotated[int | None, flag(_MEMORY, "N", "Limit a step to N tokens, which bounds the workspace.")]
_KVDtype = Annotated[
    str, flag(_MEMORY, "TYPE", "Pass int8 to about halve the KV cache of a token. auto uses the model's type.")
]
_EmbeddingDevice = Annotated[
    str | None, flag(_MEMORY, "DEVICE", "Pass cpu to keep the embedding table out of the GPU's memory.")
]
_ExpertCache = Annotated[
    str | None,
    flag(_MEMORY, "SIZE|N|off", "Leave the experts on disk, and cache this size of them, or N for each layer."),
]

_Speculate = Annotated[int, flag(_SPEED, "K", "Decode speculatively, proposing up to K tokens at each step.")]
_PrefixCache = Annotated[bool, flag(_SPEED, None, "Do not reuse what earlier prompts computed.")]
_CudaGraphs = Annotated[bool, flag(_SPEED, None, "Do not replay decode steps on a GPU as CUDA graphs.")]
_ExpertPrefetch = Annotated[bool, flag(_SPEED, None, "Do not read the next layer's likely experts ahead.")]

Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]

# The flags of a command that loads a model, by the name of the option of `load`, with their defaults.
_LOADING: dict[str, tuple[Any, Any]] = {
    "spec": (Spec, None),
    "adapter": (Adapter, None),
    "tokenizer": (Tokenizer, None),
    "mmproj": (_Mmproj, None),
    "revision": (Revision, None),
    "trust_remote_code": (TrustRemoteCode, False),
    "config_overrides": (Overrides, None),
    "device": (Device, "auto"),
    "backend": (Backend, "auto"),
    "dtype": (Dtype, "auto"),
    "quantize": (_Quantize, None),
    "tensor_parallel": (_TensorParallel, None),
    "memory": (_Memory, None),
    "max_context": (_MaxContext, None),
    "max_batch_tokens": (_MaxBatchTokens, None),
    "kv_dtype": (_KVDtype, "auto"),
    "embedding_device": (_EmbeddingDevice, None),
    "expert_cache": (_ExpertCache, None),
    "speculate": (_Speculate, 0),
    "prefix_cache": (_PrefixCache, True),
    "cuda_graphs": (_CudaGraphs, True),
    "expert_prefetch": (_ExpertPrefetch, True),
}


def loads_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `load`. Its last parameter, `loading`, receives them as keyword arguments."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in _LOADING}
        if "TORCHELASTIC_RUN_ID" in os.environ:  # only the first rank goes on to bind a port, read input or print
            from specloom.engine.parallel.followers import join, launched_size

            chosen["tensor_parallel"] = chosen["tensor_parallel"] or launched_size()
            join(chosen["tensor_parallel"])
        chosen["config_overrides"] = assignments(chosen["config_overrides"])
        command(**arguments, loading=chosen)

    parameters = [*signature(command).parameters.values()][:-1]
    for name, (annotation, default) in _LOADING.items():
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    run.__dict__["__signature__"] = Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def assignments(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Each value is JSON, or else a plain word."""
    from specloom.registry.language.document import scalar

    values = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise RequestError(f'"{pair}" is not of the form KEY=VALUE.')
        if text.startswith(("{", "[", '"')):
            values[key] = parse_json(text, key)
        else:
            values[key] = scalar(_PYTHON.get(text, text))
    return values


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the value of {name} is not JSON: {error}.") from None


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_rows(rows: Iterable[tuple[str, object]]) -> None:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        print(f"{label:<{width}}  {value}")
