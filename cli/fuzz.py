"""specloom fuzz"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from specloom.cli import options
from specloom.errors import RequestError

Reference = Annotated[
    str | None,
    Option(metavar="MODEL", help="A folder, hub id, model type or module:Class, in place of the stock class."),
]


def fuzz(
    context: typer.Context,
    targets: Annotated[list[str] | None, Argument(metavar="TYPE_OR_SPEC...", show_default=False)] = None,
    every: Annotated[bool, Option("--all", help="Every registered type that transformers has.")] = False,
    examples: Annotated[int | None, Option(min=1, help="Examples to compare: 100, or 50 for each mutant.")] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same run.")] = 0,
    backend: Annotated[str | None, Option(help="Run on this backend alone, not on all that the CPU has.")] = None,
    tensor_parallel: Annotated[int, Option(min=1, metavar="N", help="Split each example over N ranks.")] = 1,
    reference: Reference = None,
    trust_remote_code: options.TrustRemoteCode = False,
    replay: Annotated[str | None, Option(metavar="CASE", help="Run one case, as a failure prints it.")] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write the first failing case as a checkpoint.")] = None,
    mutate: Annotated[bool, Option("--mutate", help="Plant faults in the spec, and report the share caught.")] = False,
    json: options.Json = False,
) -> None:
    """Compare specs with transformers on random tiny models. Exits with 1 on a difference."""
    if bool(targets) == every:
        raise RequestError("name the model types or spec files to fuzz, or else pass --all.")
    if (replay or reference) and len(targets or ()) != 1:
        raise RequestError("--replay and --reference apply to one spec.")
    if mutate and (replay or save):
        raise RequestError("--mutate takes neither --replay nor --save.")
    if save and save.exists() and not (save.is_dir() and not any(save.iterdir())):
        raise RequestError(f"{save} already exists. Give --save a new folder.")

    from specloom.engine.parallel.followers import keeping_followers
    from specloom.parity.configs.cases import Case
    from specloom.parity.fuzz.fuzzing import Fuzzer
    from specloom.parity.mutate.mutation import run_mutants

    against = imported(reference)
    fuzzers = [
        Fuzzer.of(target, against, backend, trust_remote_code, tensor_parallel)
        for target in targets or _with_references()
    ]
    reports: list[Any] = []
    context.with_resource(keeping_followers())
    for fuzzer in fuzzers:
        if mutate:
            reports.append(run_mutants(fuzzer, examples or 50, seed))
        else:
            reports.append(fuzzer.replay(Case.from_json(replay)) if replay else fuzzer.run(examples or 100, seed))
        if not json:
            print(reports[-1], flush=True)
        if save and fuzzer.failing:
            try:
                fuzzer.save(save)
            except OSError as cause:
                raise RequestError(f"{save} cannot be written: {cause.strerror}.") from None
            print(f"The failing case is in {save}.", file=sys.stderr)
            save = None
    failed = [report.model_type for report in reports if not report.passed]
    if json:
        options.print_json({"passed": not failed, "reports": [report.to_dict() for report in reports]})
    elif len(reports) > 1:
        print(f"{len(reports) - len(failed)} of {len(reports)} passed." + f" Failed: {' '.join(failed)}" * bool(failed))
    raise typer.Exit(int(bool(failed)))


def imported(reference: str | None) -> Any:
    """The class that `module:Class` names; anything else as it is."""
    module, colon, name = (reference or "").partition(":")
    if not colon or Path(reference or "").exists():
        return reference
    try:
        return getattr(import_module(module), name)
    except Exception as cause:
        raise RequestError(f"{reference} cannot be imported: {cause}. Is its folder on PYTHONPATH?") from cause


def _with_references() -> list[str]:
    from transformers import CONFIG_MAPPING

    from specloom.registry.discovery import model_types

    if lacking := [name for name in model_types() if name not in CONFIG_MAPPING]:
        print(f"Not fuzzed, since transformers has no such type: {', '.join(lacking)}.", file=sys.stderr)
    return [name for name in model_types() if name not in lacking]
