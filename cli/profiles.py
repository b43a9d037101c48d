"""specloom bench --profile"""

from dataclasses import asdict
from typing import Any

from specloom.cli import options
from specloom.engine.model import Model, engine_of
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Ceilings, Probe
from specloom.tools.profiling import Row, profile

_TITLES = ("count", "ms", "share", "GB/s", "of memory", "GFLOP/s", "of float32")


def print_profiles(
    model: Model, steps: dict[str, list[list[int]]], repeats: int, setup: dict[str, Any], json: bool
) -> None:
    """`steps` has the prompts of each step by its title, the prefill first."""
    backend = engine_of(model).runner.backend
    ceilings = Probe(backend.library).measure() if isinstance(backend, CpuBackend) else None
    tables = {
        title: profile(model, prompts, index > 0, repeats, ceilings)
        for index, (title, prompts) in enumerate(steps.items())
    }
    if json:
        listed = {title: [asdict(row) for row in rows] for title, rows in tables.items()}
        options.print_json({**setup, "ceilings": ceilings and asdict(ceilings), "steps": listed})
        return
    options.print_rows([*setup_rows(setup), *_described(ceilings)])
    for title, rows in tables.items():
        heading = f"{title}: {sum(row.milliseconds for row in rows):,.1f} ms"
        width = max(len(heading), *(len(row.operation) for row in rows))
        print()
        for label, cells in [(heading, _TITLES), *((row.operation, _cells(row)) for row in rows)]:
            print((label.ljust(width) + "".join(cell.rjust(12) for cell in cells)).rstrip())


def setup_rows(setup: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name.replace("_", " "), value) for name, value in setup.items()]


def _described(ceilings: Ceilings | None) -> list[tuple[str, str]]:
    if ceilings is None:
        return []
    peaks = {name.removesuffix("_operations"): rate for name, rate in asdict(ceilings).items() if "operations" in name}
    arithmetic = ", ".join(f"{rate / 1e9:,.0f} in {name}" for name, rate in peaks.items() if rate)
    return [("memory", f"{ceilings.bytes_read / 1e9:,.1f} GB/s"), ("peak GFLOP/s", arithmetic)]


def _cells(row: Row) -> tuple[str, ...]:
    def shown(value: float | None, form: str) -> str:
        return format(value, form) if value else ""

    return (
        str(row.count),
        f"{row.milliseconds:,.2f}",
        f"{row.share:.1%}",
        shown(row.bytes_per_second / 1e9, ",.1f"),
        shown(row.of_bandwidth, ".0%"),
        shown(row.flops / 1e9, ",.0f"),
        shown(row.of_arithmetic, ".0%"),
    )
