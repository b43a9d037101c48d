"""A program may end with requests in any state."""

import subprocess
import sys

from support import tiny

PROGRAM = f"""
import atexit, threading, specloom

def last_words():
    print(len(model.generate([1], 3, ignore_eos=True).token_ids))

def endless():
    while True:
        model.generate([2], 150, ignore_eos=True)

atexit.register(last_words)
model = specloom.from_config({tiny.config()}, "cpu", memory="64MiB")
streams = [model.stream([3, token], ignore_eos=True) for token in range(4)]
for stream in streams:
    next(stream)
threading.Thread(target=endless, daemon=True).start()
"""


def test_open_streams_a_busy_thread_and_an_exit_handler_end_quietly():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")
