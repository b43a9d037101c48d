"""Compiles, with no GPU, each variant of a kernel that the published models launch, and prints a report as JSON.

It runs as a process of its own, since Triton cannot compile in one that interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from specloom.engine.sampling.draws import Operands, Room
from specloom.kernels import ops
from specloom.kernels.layouts import Dense, Packed
from specloom.kernels.triton.calls import Call
from support import gpu_cases
from support.gpu import DTYPES, Placed, built, unchecked_backend
from support.gpu_models import MODELS, PROCESSORS, SHAPES, calls, meta_runner
from support.kernels import Setting
from support.packed import SCHEMES

META = torch.device("meta")


def stack_bytes(cubin):
    """For each thread. It is where registers spill to."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def variants(launches, capability):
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
        yield function, bound, triton.compile(ASTSource(function, *source), target, vars(options))


def compiled(launches, capability):
    for function, bound, kernel in variants(launches, capability):
        ptx = kernel.asm["ptx"]
        yield {
            "kernel": function.__name__,
            "float32_weight": function.__name__ == "_linear" and bound["weight"][0].dtype == torch.float32,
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


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def packed(name, count, rows, columns):
    data = blank(count, rows, SCHEMES[name].row_bytes(columns), dtype=torch.uint8)
    return Packed(data, columns, SCHEMES[name], torch.bfloat16)


def linear(weight, tokens):
    return ops.Linear(blank(tokens, 1, weight.columns), weight, None, blank(tokens, 1, weight.rows))


def experts(name, tokens):
    x, ids, slots = blank(tokens, 2048), blank(tokens, 8, dtype=torch.int32), blank(256, dtype=torch.int32)
    stacks = (packed(name, 256, 1024, 2048), None, packed(name, 256, 2048, 512), None)
    scratch = (blank(tokens * 8, 1024), blank(tokens * 8, 2048))
    return ops.Experts(x, ids, ids.float(), slots, *stacks, ops.Activation("silu"), *scratch, torch.empty_like(x))


def stored_launches(turn, turns, thorough):
    """Quantised weights at published sizes.

    One decoder serves every tile, so unless `thorough`, the formats take the tiles and the `turns` chips in turn.
    """
    heights, listed = (1, 100, 1024), []
    for (index, name), (place, tokens) in product(enumerate(SCHEMES), enumerate(heights)):
        if thorough or (index % turns, index % len(heights)) == (turn, place):
            listed.append(linear(packed(name, 1, 4096, 4096), tokens))
        if thorough or (name == "q4_k" and tokens == (1, 1024)[turn % 2]):
            listed.append(experts(name, tokens))
    router, ids = Dense(blank(1, 256, 2048, dtype=torch.float32)), blank(1, dtype=torch.int32)
    listed += [linear(router, tokens) for tokens in (heights if thorough else heights[2 * turn :][:1])]
    listed.append(ops.Embed(packed("nvfp4", 1, 9, 2048), ids, blank(1, 2048)))
    listed.append(Operands(blank(2, 151_936), Room(draws=1, adjustments=1, masks=0)).op)
    return unchecked_backend(PROCESSORS).lower(listed).calls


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
        listed = Placed(built(Setting(), build), META, dtype).ops
        yield from (call for call in unchecked_backend().lower(listed).calls if isinstance(call, Call))


if __name__ == "__main__":
    examples, *capabilities = map(int, sys.argv[1:])
    triton.knobs.compilation.disable_line_info = True  # it changes no instruction, and takes time
    launches, report = list(published_launches()), {}
    for turn, capability in enumerate(capabilities):
        stored = stored_launches(turn, len(capabilities), thorough=examples > 10)
        report[capability] = list(compiled([*launches, *stored], capability))
    json.dump(report | {"drawn": list(compiled(drawn_launches(examples), capabilities[-1]))}, sys.stdout)
