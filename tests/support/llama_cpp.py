"""llama.cpp's source, for the tests that use its converter and its vectors. SPECLOOM_LLAMA_CPP names its folder."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from specloom.parity.against.llama_cpp import Converter


def source():
    if not os.environ.get("SPECLOOM_LLAMA_CPP"):
        pytest.skip("SPECLOOM_LLAMA_CPP does not name llama.cpp's source")
    return Path(os.environ["SPECLOOM_LLAMA_CPP"])


def convert(jobs):
    """Each job is the arguments of one run of convert_hf_to_gguf.py, the checkpoint's folder first."""
    with closing(Converter(source())) as converter:
        for folder, *flags in jobs:
            converter.convert(folder, Path(folder, "model.gguf"), [str(flag) for flag in flags], own_vocabulary=True)
