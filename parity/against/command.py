"""An engine that is a command of the user's. docs/other-engines.md has the protocol."""

import shlex
import shutil
import subprocess
from pathlib import Path

from torch import Tensor

from specloom.errors import RequestError
from specloom.parity.against.children.forks import REFUSED
from specloom.parity.against.engines import (
    LOGITS,
    SECONDS,
    NoLogits,
    OtherEngine,
    crash,
    end_group,
    hang,
    last_fault,
    read_logits,
)

LOG = "engine.log"


class Command(OtherEngine):
    def __init__(self, command: str, seconds: float = SECONDS) -> None:
        self.name = command
        self._seconds = seconds
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise RequestError(f"the command {command!r:.80} cannot be split into words: {error}.") from None
        if not self._words or not shutil.which(self._words[0]):
            raise RequestError(f"--against takes llama.cpp or a command, and {command!r:.80} starts with no program.")

    def logits(self, folder: Path, tokens: list[int]) -> Tensor:
        log = folder / LOG
        status = self._run(folder, log)
        if status == REFUSED:
            raise NoLogits("is refused", last_fault(log))
        if status:
            raise crash(status, log)
        return read_logits(folder / LOGITS, len(tokens))

    def _run(self, folder: Path, log: Path) -> int:
        words = [*self._words, str(folder.resolve())]
        with log.open("wb") as file:
            try:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
                )
            except OSError as error:
                raise RequestError(f"{words[0]} cannot be run: {error.strerror}.") from None
        try:
            return process.wait(self._seconds)
        except subprocess.TimeoutExpired:
            raise hang(self._seconds) from None
        finally:
            end_group(process)
