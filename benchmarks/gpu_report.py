"""Runs on a GPU what CI cannot, with no network and within ten minutes, and writes a report to send in."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--no-header", "-p", "no:cacheprovider"]
FUZZ = ["-m", "specloom", "fuzz", "--backend", "triton", "--examples", "4"]
SPECS = ["qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
WORKERS = str(min(8, max(1, (os.cpu_count() or 1) // 2)))

# The checks spend their time compiling, so they run side by side. The benchmark then has the GPU to itself.
CHECKS = {
    "Kernels": [*PYTEST, "-n", WORKERS, "tests/gpu/test_gpu_kernels.py"],
    "Quantised weights": [*PYTEST, "tests/gpu/test_gpu_packed.py"],
    "Sampling": [*PYTEST, "tests/kernels/test_draw_tokens.py", "-k", "triton"],
    "Graphs against single launches": [*PYTEST, "tests/gpu/test_gpu_graphs.py"],
    "Self-check and placement": [*PYTEST, "tests/gpu/test_gpu_backend.py", "-k", "not agrees_with_transformers"],
    **{f"Fuzzing {spec}": [*FUZZ, spec] for spec in SPECS},
}
CHECK_SECONDS = 330
TOTAL_SECONDS = 580


class Stage:
    def __init__(self, title: str, arguments: list[str]) -> None:
        self.title, self.arguments, self.output = title, arguments, tempfile.TemporaryFile()  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"},
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its own children can be stopped with it
        )

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def section(self, deadline: float) -> str:
        try:
            verdict = "failed" if self.process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time (compiled kernels are kept, so another run gets further)"
            self.stop()
        print(f"{self.title}: {verdict}", flush=True)
        self.output.seek(0)
        text = self.output.read().decode(errors="replace")[-20_000:].replace(str(ROOT), ".").strip()
        return f"## {self.title}: {verdict}\n\n```\n$ python {' '.join(self.arguments)}\n{text}\n```\n"


def machine() -> str:
    gpu = torch.cuda.get_device_properties(0)
    packages = ", ".join(f"{name} {version(name)}" for name in ("specloom", "torch", "triton", "transformers"))
    return (
        f"# specloom on {gpu.name}\n\nsm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
        f"{gpu.total_memory / 2**30:.0f} GiB; CUDA {torch.version.cuda}; {os.cpu_count()} CPU threads.\n"
        f"Python {platform.python_version()}, {packages}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to gpu_speed.py.")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    arguments, for_benchmark = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Without one, `make test` interprets the kernels")
    start = time.monotonic()
    sections = [machine()]
    stages = list[Stage]()
    try:
        stages.extend(Stage(*check) for check in CHECKS.items())
        sections.extend(stage.section(start + CHECK_SECONDS) for stage in stages)
        stages.append(Stage("Benchmark", ["benchmarks/gpu_speed.py", *for_benchmark]))
        sections.append(stages[-1].section(start + TOTAL_SECONDS))
    finally:
        for stage in stages:
            stage.stop()
        arguments.output.write_text("\n".join(sections))
        print(f"Wrote {arguments.output}.")
    sys.exit(any(stage.process.returncode for stage in stages))


if __name__ == "__main__":
    main()
