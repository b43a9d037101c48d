"""specloom fuzz"""

import os
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from specloom.cli import options
from specloom.cli.options import flag
from specloom.errors import RequestError
from specloom.parity.against import LLAMA_CPP

_EXAMPLES = "Examples"
_COMPARISON = "Comparison"
_FAILURES = "Failures"
_ENGINES = "Other engines"
_LONGEST_TIMEOUT = 86_400


def fuzz(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        Argument(metavar="TYPE_OR_SPEC", help="Name the model types or spec files to fuzz.", show_default=False),
    ] = None,
    every: Annotated[bool, Option("--all", help="Fuzz every registered type that transformers has.")] = False,
    examples: Annotated[
        int | None,
        flag(
            _EXAMPLES,
            "N",
            "Compare N examples. The default is 100, or 50 for each mutant, or 20 with --against.",
            min=1,
        ),
    ] = None,
    seed: Annotated[int, flag(_EXAMPLES, "N", "Choose the examples. The same seed gives the same run.", min=0)] = 0,
    backend: Annotated[
        str | None, flag(_COMPARISON, "NAME", "Run on this backend alone, not on all that the CPU has.")
    ] = None,
    tensor_parallel: Annotated[int, flag(_COMPARISON, "N", "Shard each example over N ranks.", min=1)] = 1,
    reference: Annotated[
        str | None,
        flag(_COMPARISON, "MODEL", "Compare with this folder, hub id, type or module:Class, not the stock class."),
    ] = None,
    gradients: Annotated[
        bool,
        Option("--gradients", help="Compare the trainable module's loss and gradients.", rich_help_panel=_COMPARISON),
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    replay: Annotated[str | None, flag(_FAILURES, "CASE", "Run one case, given as a failure prints it.")] = None,
    save: Annotated[
        Path | None, flag(_FAILURES, "DIR", "Write the first failing case as a checkpoint. With --against, write each.")
    ] = None,
    mutate: Annotated[
        bool, Option("--mutate", help="Plant faults in the spec, and report how many are caught.")
    ] = False,
    against: Annotated[
        str | None, flag(_ENGINES, "ENGINE", "Fuzz another engine against the spec: llama.cpp, or a command.")
    ] = None,
    converter: Annotated[
        Path | None,
        flag(_ENGINES, "DIR", "Make llama.cpp's files with the converter in this folder of its source."),
    ] = None,
    timeout: Annotated[
        float | None, flag(_ENGINES, "N", "Report a hang after N seconds on one model. The default is 60.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Compare specs with transformers, or with another engine, on tiny random models.

    The exit status is 1 if they differ.
    """
    if bool(targets) == every:
        raise RequestError("name the model types or spec files to fuzz, or else pass --all.")
    if (replay or reference) and len(targets or ()) != 1:
        raise RequestError("--replay and --reference apply to one spec.")
    if mutate and (replay or save):
        raise RequestError("--mutate takes neither --replay nor --save.")
    if against is not None and (mutate or backend or tensor_parallel > 1):
        raise RequestError("--against takes none of --mutate, --backend and --tensor-parallel.")
    if gradients and (against is not None or mutate or backend or tensor_parallel > 1):
        raise RequestError("--gradients takes none of --against, --mutate, --backend and --tensor-parallel.")
    if converter and against != LLAMA_CPP:
        raise RequestError(f"--converter applies only with --against {LLAMA_CPP}.")
    if timeout is not None and (against is None or not 0 < timeout <= _LONGEST_TIMEOUT):
        raise RequestError(f"--timeout applies only with --against. It is above 0, and at most {_LONGEST_TIMEOUT:,}.")
    if save:
        require_new_folder(save, "--save")

    from specloom.engine.parallel.followers import keeping_followers
    from specloom.parity.against.fuzzing import fuzz_engine, open_engine
    from specloom.parity.configs.cases import Case
    from specloom.parity.fuzz.fuzzing import Fuzzer
    from specloom.parity.mutate.mutation import run_mutants

    oracle = imported(reference)
    fuzzers = [
        Fuzzer.of(target, oracle, backend, trust_remote_code, tensor_parallel, gradients)
        for target in targets or _with_references()
    ]
    reports: list[Any] = []
    if against is not None:
        spaces = [fuzzer.space for fuzzer in fuzzers]
        engine = context.with_resource(closing(open_engine(against, spaces, converter, timeout)))
        case = Case.from_json(replay) if replay else None
        for report in fuzz_engine(spaces, engine, examples or 20, seed, case, save):
            reports.append(report)
            if not json:
                print(report, flush=True)
        _conclude(reports, json)
        return
    context.with_resource(keeping_followers())
    for fuzzer in fuzzers:
        if mutate:
            reports.append(run_mutants(fuzzer, examples or 50, seed))
        elif replay:
            reports.append(fuzzer.replay(Case.from_json(replay)))
        else:
            reports.append(fuzzer.run(examples or 100, seed))
        if not json:
            print(reports[-1], flush=True)
        if save and fuzzer.failing:
            try:
                fuzzer.save(save)
            except OSError as cause:
                raise RequestError(f"{save} cannot be written: {cause.strerror}.") from None
            print(f"The failing case is in {save}.", file=sys.stderr)
            save = None
    _conclude(reports, json)


def _conclude(reports: list[Any], json: bool) -> None:
    failed = [report.model_type for report in reports if not report.passed]
    if json:
        options.print_json({"passed": not failed, "reports": [report.to_dict() for report in reports]})
    elif len(reports) > 1:
        summary = f"{len(reports) - len(failed)} of {len(reports)} passed."
        if failed:
            summary += f" Failed: {' '.join(failed)}"
        print(summary)
    if failed:
        raise typer.Exit(1)


def require_new_folder(path: Path, name: str) -> None:
    if os.path.exists(path) and not (os.path.isdir(path) and os.access(path, os.R_OK) and not os.listdir(path)):
        raise RequestError(f"{path} already exists. Give {name} a new folder.")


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
