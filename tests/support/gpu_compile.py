"""Compiles, with no GPU, each variant of a kernel that the published models launch, and prints a report as JSON.

It runs as a process of its own, since Triton cannot compile in one that interprets.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from specloom.kernels.triton.calls import Call
from support import gpu_cases
from support.gpu import DTYPES, Placed, built, unchecked_backend
from support.gpu_models import MODELS, SHAPES, calls, meta_runner
from support.kernels import Setting


def stack_bytes(cubin):
    """For each thread. It is where registers spill to."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compiled(launches, capability):
    """Arguments are specialised by Triton's own code, so these are the variants that a launch would compile."""
    target = GPUTarget("cuda", capability, 32)
    backend, binders, seen = make_backend(target), {}, set()
    for call in launches:
        function = call.function
        if function not in binders:
            binders[function] = create_function_from_signature(function.signature, function.params, backend)
        bound, specialization, options = binders[function](*call.arguments, **call.constants)
        key = (function.__name__, repr(specialization), repr(options))
        if key in seen:
            continue
        seen.add(key)
        options, *source = function._pack_args(backend, call.constants, bound, specialization, options)
        kernel = triton.compile(ASTSource(function, *source), target, vars(options))
        ptx = kernel.asm["ptx"]
        yield {
            "kernel": function.__name__,
            "shared": kernel.metadata.shared,
            "stack": stack_bytes(kernel.asm["cubin"]),
            "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", ptx)),
            "fast_trigonometry": bool(re.search(r"\b(sin|cos)\.approx", ptx)),
            "atomics": bool(re.search(r"\b(atom|red)\.[.\w]*global", ptx)),
        }


def published_launches():
    for name in MODELS:
        runner = meta_runner(name)
        yield from (call for shape in SHAPES for call in calls(runner, shape) if isinstance(call, Call))


def drawn_launches(examples):
    """The options, types and awkward sizes that those models lack."""
    cases = [(dtype, gpu_cases.attention(dtype, *case)) for dtype, case in gpu_cases.ATTENTION_EDGES.values()]
    for strategy in (gpu_cases.routes, *(strategy for strategy, _, _ in gpu_cases.OPERATIONS.values())):

        @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        @given(st.sampled_from(DTYPES).flatmap(lambda dtype, of=strategy: st.tuples(st.just(dtype), of(dtype))))
        def collect(case):
            cases.append(case)

        collect()
    for dtype, build in cases:
        listed = Placed(built(Setting(), build), torch.device("meta"), dtype).ops
        yield from (call for call in unchecked_backend().lower(listed).calls if isinstance(call, Call))


if __name__ == "__main__":
    examples, *capabilities = map(int, sys.argv[1:])
    launches = list(published_launches())
    report = {capability: list(compiled(launches, capability)) for capability in capabilities}
    json.dump(report | {"drawn": list(compiled(drawn_launches(examples), capabilities[-1]))}, sys.stdout)
