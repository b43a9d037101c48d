"""What the fuzzer needs of another engine, and the processes in which such engines run."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from specloom.errors import RequestError
from specloom.parity.against.children.forks import REFUSED

SECONDS = 60.0  # for one tiny model
INPUT = "input.json"
LOGITS = "logits.bin"
_LOG_TAIL = 16_384  # bytes
_FAULT = re.compile("error|assert|failed|fatal", re.IGNORECASE)

Verdict = Literal["differs", "is lost in the file", "is not converted", "is refused", "crashes", "hangs"]


class NoLogits(Exception):
    """The engine did not run this model."""

    def __init__(self, verdict: Verdict, message: str) -> None:
        super().__init__(message)
        self.verdict: Verdict = verdict


class OtherEngine:
    name: str
    exact = False  # whether it is held to the float32 bound, and has no allowance for lower precision

    def logits(self, folder: Path, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary], for the checkpoint in `folder`. Raises NoLogits."""
        raise NotImplementedError

    def hints(self, model_type: str) -> dict[str, Any]:
        """What the engine expects of a type's configs, in the form of an entry of llama_cpp.yaml."""
        return {}

    def file(self, folder: Path) -> bytes | None:
        """What the engine made of the checkpoint and then ran, if it converts checkpoints."""
        return None

    def close(self) -> None:
        """Ends its processes."""


class Child:
    """A program of `children/`. It starts at once, so that it imports while this process does."""

    def __init__(self, program: str, *arguments: str, seconds: float = SECONDS) -> None:
        self._seconds = seconds
        self._folder = tempfile.TemporaryDirectory(prefix="specloom-")
        self._log = Path(self._folder.name, "log")
        self._greeting = ""
        command = [sys.executable, "-P", "-m", f"{__package__}.children.{program}", *arguments]
        # Forks inherit no threads, and llama.cpp would start a debugger to print a backtrace.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1", "HF_HUB_OFFLINE": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
                start_new_session=True,
            )

    def greeting(self) -> str:
        """Waits until the program is ready."""
        self._greeting = self._greeting or self._answer()
        return self._greeting

    def do(self, refusal: Verdict, **arguments: Any) -> None:
        """Raises NoLogits if the job fails."""
        self.greeting()
        job = {"log": str(self._log), "seconds": self._seconds, "arguments": arguments}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        status = int(self._answer())
        if status == -signal.SIGALRM:
            raise hang(self._seconds)
        if status:
            raise NoLogits(refusal, last_fault(self._log)) if status == REFUSED else crash(status, self._log)

    def close(self) -> None:
        end_group(self._process)
        self._folder.cleanup()

    def _answer(self) -> str:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise RequestError(f"llama.cpp's code cannot be started: {last_fault(self._log)}")
        return line.strip()


def end_group(process: subprocess.Popen[Any]) -> None:
    """Ends a process that leads a session, with all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def hang(seconds: float) -> NoLogits:
    return NoLogits("hangs", f"there was no result in {seconds:g} seconds")


def crash(status: int, log: Path) -> NoLogits:
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    return NoLogits("crashes", f"{how}: {last_fault(log)}".removesuffix(": "))


def last_fault(log: Path) -> str:
    """The line of a log that best says what went wrong."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        lines = [line for line in file.read(_LOG_TAIL).decode(errors="replace").splitlines() if line.strip()]
    faults = [line for line in lines if _FAULT.search(line)]
    errors = [line for line in faults if "error" in line.lower()]
    line = (errors or faults or lines or [""])[-1]
    return "".join(character for character in re.sub(r"(?<!\S)/\S*/", "", line) if character.isprintable())[:300]


def read_logits(path: Path, rows: int) -> Tensor:
    size = path.stat().st_size if path.is_file() else 0
    if not size or size % (4 * rows):
        raise NoLogits("crashes", f"{path.name} has {size:,} bytes, which are not {rows} rows of float32")
    return torch.from_numpy(np.fromfile(path, "<f4")).view(rows, -1)
