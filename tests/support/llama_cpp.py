"""llama.cpp's source, for the tests that use its converter, its chat templates and its tokenizer vectors.

`make llama-cpp-source` unpacks it in the virtual environment. SPECLOOM_LLAMA_CPP may name another folder.
"""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from specloom.parity.against.llama_cpp import Converter


def source():
    if named := os.environ.get("SPECLOOM_LLAMA_CPP"):
        return Path(named)
    folder = Path(sys.prefix, "llama.cpp")
    if not folder.is_dir():
        pytest.skip("llama.cpp's source is absent: run `make llama-cpp-source`")
    return folder


def convert(jobs):
    """Each job is the arguments of one run of convert_hf_to_gguf.py, the checkpoint's folder first."""
    with closing(Converter(source())) as converter:
        for folder, *flags in jobs:
            converter.convert(folder, Path(folder, "model.gguf"), [str(flag) for flag in flags], own_vocabulary=True)
