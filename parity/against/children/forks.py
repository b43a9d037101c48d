"""Importing once, and then doing each job in a fork, which may crash or hang at no cost to the next."""

import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

REFUSED = 3  # the exit status of a job that raised


def serve(work: Callable[..., None], greeting: str, prepare: Callable[..., None] = lambda **_: None) -> None:
    """Answers each line of standard input, a job as JSON, with a line that has the job's exit status.

    `prepare` gets the job's arguments before the fork, so what it imports is kept.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    print(greeting, file=answers)
    for line in sys.stdin:
        job = json.loads(line)
        prepare(**job["arguments"])
        gc.freeze()  # a collection in the fork would copy every page
        child = os.fork()
        if not child:
            os._exit(_run(work, **job))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


def _run(work: Callable[..., None], log: str, seconds: float, arguments: dict[str, Any]) -> int:
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.setitimer(signal.ITIMER_REAL, seconds)  # with no handler, it ends native code too
    try:
        work(**arguments)
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and not isinstance(error, ChildProcessError):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            said = " ".join(str(error).split()) or frame.line
            print(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {said}", file=sys.stderr)
        sys.stderr.flush()
        return REFUSED
    return 0
