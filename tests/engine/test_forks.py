"""A forked child gets an answer or an error, and leaves its parent unharmed. The scenes are in support/forks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import specloom
from specloom.errors import ResourceError
from support import tiny

SCENES = [
    "first_load_in_the_child",
    "inherited_and_fresh_models",
    "runtime_that_cannot_end_its_pool",
    "pool",
    "open_stream",
    "request_of_another_thread",
    "another_thread_at_work",
    "stream_in_a_step_of_another_thread",
    "another_thread_importing",
    "streamed_experts",
    "ranks",
]


def test_children_answer_as_their_parent_does(llama_folder, tmp_path):
    llama_folder.rename(tmp_path / "llama")
    tiny.saved(tmp_path / "experts", "qwen3_moe", num_key_value_heads=2)
    folders = [str(Path(module.__file__).parents[1]) for module in (tiny, specloom)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-m", "support.forks", *SCENES]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, SCENES), done.stderr


def test_a_fork_of_a_process_that_used_cuda_is_told_to_spawn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(ResourceError, match="spawn"):
        specloom.from_config(tiny.config(), "cuda")
    assert len(specloom.from_config(tiny.config(), "cpu").generate([1], 2).token_ids) == 2
