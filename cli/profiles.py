"""specloom bench --profile"""

from dataclasses import asdict
from typing import Any

from specloom.cli import options
from specloom.engine.model import Model, engine_of
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Ceilings, Probe
from specloom.kernels.cpu.threads import Census
from specloom.tools.profiling import Row, latest_census, profile

_TITLES = ("count", "ms", "share", "GB/s", "of memory", "GFLOP/s", "of float32")
_CENSUS_TITLES = ("barriers", "tasks", "serial", "speed-up")
_MANY_THREADS = (16, 64)


def print_profiles(
    model: Model, steps: dict[str, list[list[int]]], repeats: int, setup: dict[str, Any], json: bool
) -> None:
    """`steps` has the prompts of each step by its title, the prefill first."""
    backend = engine_of(model).runner.backend
    ceilings = Probe(backend.library).measure() if isinstance(backend, CpuBackend) else None
    tables = {}
    censuses = {}
    for index, (title, prompts) in enumerate(steps.items()):
        tables[title] = profile(model, prompts, index > 0, repeats, ceilings)
        censuses[title] = list(filter(None, (latest_census(model, threads) for threads in _MANY_THREADS)))
    if json:
        listed = {
            name: {title: [asdict(row) for row in rows] for title, rows in by_step.items()}
            for name, by_step in (("steps", tables), ("censuses", censuses))
        }
        options.print_json({**setup, "ceilings": ceilings and asdict(ceilings), **listed})
        return
    options.print_rows([*setup_rows(setup), *_described(ceilings)])
    for title, rows in tables.items():
        heading = f"{title}: {sum(row.milliseconds for row in rows):,.1f} ms"
        _print_table([(heading, _TITLES), *((row.operation, _cells(row)) for row in rows)])
    if divided := [_census_row(title, census) for title, found in censuses.items() for census in found]:
        _print_table([("on more cores", _CENSUS_TITLES), *divided])


def _print_table(rows: list[tuple[str, tuple[str, ...]]]) -> None:
    width = max(len(label) for label, _ in rows)
    print()
    for label, cells in rows:
        print((label.ljust(width) + "".join(cell.rjust(12) for cell in cells)).rstrip())


def _census_row(title: str, census: Census) -> tuple[str, tuple[str, ...]]:
    serial = census.serial_seconds / census.seconds
    speed_up = census.seconds / census.ideal_seconds
    cells = (f"{census.barriers:,}", f"{census.tasks:,}", f"{serial:.1%}", f"{speed_up:.1f}")
    return f"{title}, {census.threads} threads", cells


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
