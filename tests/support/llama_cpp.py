"""llama.cpp's source, for the tests that use its converter and its vectors. SPECLOOM_LLAMA_CPP names its folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# One interpreter imports the converter, and each conversion is a fork of it, since its flags are class attributes.
# It knows pre-tokenizers by a hash of their output, so it has to be told that of the tiny one.
_DRIVER = """
import json, os, sys
root, jobs = json.loads(sys.argv[1])
sys.path[:0] = [root, os.path.join(root, "gguf-py")]
import convert_hf_to_gguf, conversion.base, conversion.llama, conversion.qwen
from transformers import AutoTokenizer
for job in jobs:
    AutoTokenizer.from_pretrained(job[0])  # its slow imports happen once
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for job in jobs:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, job
    else:
        sys.argv[1:] = job
        convert_hf_to_gguf.main()
        os._exit(0)
"""


def source():
    if not os.environ.get("SPECLOOM_LLAMA_CPP"):
        pytest.skip("SPECLOOM_LLAMA_CPP does not name llama.cpp's source")
    return Path(os.environ["SPECLOOM_LLAMA_CPP"])


def convert(jobs):
    """Each job is the arguments of one run of convert_hf_to_gguf.py."""
    task = json.dumps([str(source()), [[str(argument) for argument in job] for job in jobs]])
    done = subprocess.run([sys.executable, "-B", "-c", _DRIVER, task], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-1500:]
