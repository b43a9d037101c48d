"""`specloom fuzz --against`: choosing the engine, and a folder for each finding."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from specloom.errors import RequestError
from specloom.parity.against import LLAMA_CPP
from specloom.parity.against.command import Command
from specloom.parity.against.engines import SECONDS, OtherEngine
from specloom.parity.against.folders import case_of
from specloom.parity.against.llama_cpp import Converter, Export, LlamaCpp
from specloom.parity.against.report import AgainstReport
from specloom.parity.against.search import Search
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space


def open_engine(name: str, spaces: Sequence[Space], converter: Path | None, seconds: float | None) -> OtherEngine:
    seconds = seconds or SECONDS
    if name != LLAMA_CPP:
        return Command(name, seconds)
    if find_spec("llama_cpp") is None:
        raise RequestError(f"--against {LLAMA_CPP} needs its Python binding: pip install llama-cpp-python")
    writer = Converter(converter, seconds) if converter else Export({space.model_type: space.spec for space in spaces})
    with ExitStack() as on_failure:
        on_failure.callback(writer.close)
        engine = LlamaCpp(writer, seconds)
        on_failure.pop_all()
    return engine


def fuzz_engine(
    spaces: Sequence[Space], engine: OtherEngine, examples: int, seed: int, replay: Case | None, save: Path | None
) -> Iterator[AgainstReport]:
    """Without `save`, the findings' folders lie in a temporary one, which is left for the user."""
    suspects = Counter[str]()
    for space in spaces:
        search = Search(space, engine, seed, suspects)
        report = search.replay(replay) if replay else search.run(examples)
        for index, finding in enumerate(report.findings):
            save = save or Path(tempfile.mkdtemp(prefix="specloom-findings-"))
            folders = (save / f"{Path(space.model_type).name}-{number}" for number in count(1))
            folder = next(folder for folder in folders if not folder.exists())
            search.reproduce(replay or case_of(finding.config, seed), folder)
            report.findings[index] = replace(finding, folder=str(folder))
        yield report
