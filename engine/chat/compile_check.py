"""Compiling a grammar first in a process that can be stopped.

llguidance cannot be interrupted, and a few hundred bytes of schema can keep it busy for minutes. No count of keywords
foretells which will. This file is also the program of that process, so it imports nothing of specloom's.
"""

import signal
import subprocess
import sys
from pathlib import Path


def compile_in_subprocess(lark: str, seconds: float) -> int:
    """The process's exit status. It is 0 if the grammar was compiled or rejected within `seconds` of processor time."""
    import llguidance

    packages = Path(llguidance.__file__).parents[1]
    command = [sys.executable, "-I", "-S", __file__, str(packages), str(seconds)]
    return subprocess.run(command, input=lark.encode(), capture_output=True, check=False).returncode


def _main(packages: str, seconds: str) -> None:
    sys.path.append(packages)
    from llguidance import LLMatcher, LLTokenizer

    lark = sys.stdin.buffer.read().decode()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(lark), log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()


if __name__ == "__main__":
    _main(*sys.argv[1:])
