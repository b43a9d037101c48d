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


def loading(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Loading")


ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A folder, a .gguf file, or a hub id (org/repo:Q4_K_M).")]
Dtype = Annotated[str, loading(help="float32, bfloat16 or float16; auto follows the checkpoint.")]
Device = Annotated[str, loading(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Backend = Annotated[str, loading(help="reference, cpu or triton; auto takes the fastest.")]
Spec = Annotated[str | None, loading(help="A spec file or model type, in place of the one that the config finds.")]
Revision = Annotated[str | None, loading(help="A branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[bool, loading("--trust-remote-code", help="Let the checkpoint's own Python code run.")]
Overrides = Annotated[
    list[str] | None, loading("--set", metavar="KEY=VALUE", help="Change a config value. It may be repeated.")
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]

# The flags of a command that loads a model, by the name of the option of `load`, with their defaults.
_LOADING: dict[str, tuple[Any, Any]] = {
    "dtype": (Dtype, "auto"),
    "device": (Device, "auto"),
    "backend": (Backend, "auto"),
    "spec": (Spec, None),
    "revision": (Revision, None),
    "trust_remote_code": (TrustRemoteCode, False),
    "config_overrides": (Overrides, None),
    "quantize": (
        Annotated[
            str | None, loading(metavar="PLAN", help="int8, int4, fp8, nvfp4, or by role: experts=int4,head=int8.")
        ],
        None,
    ),
    "max_context": (Annotated[int | None, loading(help="The longest sequence, in tokens.")], None),
    "max_batch_tokens": (Annotated[int | None, loading(help="The most tokens in one step.")], None),
    "memory": (
        Annotated[str | None, loading(metavar="SIZE", help="For weights, workspace and caches together, as in 10GiB.")],
        None,
    ),
    "kv_dtype": (Annotated[str, loading(help="int8 about halves the pages; auto is the model's type.")], "auto"),
    "prefix_cache": (Annotated[bool, loading(help="Reuse what earlier prompts computed.")], True),
    "speculate": (Annotated[int, loading(metavar="K", help="Guess up to K tokens ahead of each step.")], 0),
    "cuda_graphs": (Annotated[bool, loading(help="Replay decoding steps on a GPU as CUDA graphs.")], True),
    "embedding_device": (Annotated[str | None, loading(help="cpu keeps a GPU's embedding table on the host.")], None),
    "expert_cache": (
        Annotated[
            str | None,
            loading(metavar="SIZE|N|off", help="Leave the experts on disk, and cache this size, or N of each layer."),
        ],
        None,
    ),
    "expert_prefetch": (Annotated[bool, loading(help="Read the next layer's likely experts ahead.")], True),
    "tensor_parallel": (
        Annotated[
            int | None, loading(metavar="N", help="Split the model over N ranks. Under torchrun, all of its own.")
        ],
        None,
    ),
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
        command(**arguments, loading=chosen | {"config_overrides": assignments(chosen["config_overrides"])})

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
        values[key] = parse_json(text, key) if text.startswith(("{", "[", '"')) else scalar(_PYTHON.get(text, text))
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
