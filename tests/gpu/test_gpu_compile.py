"""The published models' kernels, compiled ahead of time. This catches what the interpreter lets through."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest.importorskip("triton")

# The most that any chip of the family may use. sm_86 and sm_89 run sm_80's code, with 99 KiB to its 163.
SHARED_MEMORY = {"80": 99 * 1024, "90": 227 * 1024}
ON_TENSOR_CORES = {"_attend", "_linear", "_grouped_matmul", "_delta_systems", "_delta_chunks"}
OTHERS = {"_look_up", "_norm", "_angles", "_prepare", "_merge", "_activate", "_route", "_sort", "_combine"}
OTHERS |= {"_add", "_add_parts", "_convolve", "_delta_rows", "_draw_tokens"}


def compile_all():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]
    command = [sys.executable, "-m", "support.gpu_compile", str(settings().max_examples // 10), *SHARED_MEMORY]
    done = subprocess.run(
        command, env=environment | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def test_every_variant_suits_the_chip():
    """One test, so that parallel workers do not each compile everything."""
    report = compile_all()
    for capability, shared_memory in SHARED_MEMORY.items():
        assert {variant["kernel"] for variant in report[capability]} == ON_TENSOR_CORES | OTHERS
        for variant in report[capability]:
            assert variant["shared"] <= shared_memory, (capability, variant)
            assert variant["stack"] <= 256, (capability, variant)
            on_tensor_cores = variant["kernel"] in ON_TENSOR_CORES and not variant["float32_weight"]
            assert variant["tensor_cores"] == on_tensor_cores, (capability, variant)
            assert not variant["atomics"], (capability, variant)  # their order would vary from run to run
            assert not variant["fast_trigonometry"], (capability, variant)  # it is wrong at a long context's angles
    rare = {"_add", "_limit", "_reorder", "_rotate", "_write_pages", "_scan"}
    assert {variant["kernel"] for variant in report["drawn"]} >= rare
    assert max(variant["shared"] for variant in report["drawn"]) <= min(SHARED_MEMORY.values())
