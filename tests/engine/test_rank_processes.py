"""How ranks start and end."""

import json
import os
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch

import specloom
from specloom.engine.execute.runner import Runner
from specloom.engine.model import engine_of
from specloom.engine.parallel.leader import Leader
from specloom.engine.parallel.link import Link
from specloom.serve.api.app import create_app
from specloom.serve.settings import ServerSettings
from support import tiny
from support.interrupts import interrupt_in
from support.serving import PATIENCE, until

IDS = tiny.tokens(9)
CONFIG = tiny.config("qwen3_5_text", num_attention_heads=4, num_key_value_heads=2)
OPTIONS = {"device": "cpu", "memory": "64MiB"}
# With no guard on __main__: a follower that imported it would start followers of its own.
SCRIPT = f"""
import json, sys, specloom
model = specloom.from_config({CONFIG}, tensor_parallel=2, **{OPTIONS})
print(json.dumps(model.generate({IDS}, 4).token_ids), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def expected():
    return specloom.from_config(CONFIG, **OPTIONS).generate(IDS, 4).token_ids


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return str(tmp_path / "script.py")


def followers_of(model):
    return Leader.behind(engine_of(model).runner).followers


def split():
    model = specloom.from_config(CONFIG, tensor_parallel=2, **OPTIONS)
    (child,) = followers_of(model).processes.children
    return model, psutil.Process(child.pid)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_thread_that_closes_a_model_destroys_its_link():
    """A daemon thread that did so while Python exits would abort the process."""
    model, _ = split()
    threads = []
    weakref.finalize(followers_of(model).link, lambda: threads.append(threading.current_thread()))
    model.close()
    assert threads == [threading.current_thread()]


def test_the_last_broadcast_is_not_left_for_gloos_thread_to_free():
    """It too would abort the process, if that came as Python exits."""
    link = Link(torch.distributed.HashStore(), 0, 1, 1)
    tensor = torch.zeros(8)
    freed_on = []
    weakref.finalize(tensor, lambda: freed_on.append(threading.current_thread()))
    link.host.broadcast(tensor)
    del tensor
    time.sleep(0.2)  # gloo's thread lets go of it
    assert freed_on == []
    del link
    until(lambda: freed_on)


def test_an_interrupt_leaves_the_ranks_in_step_and_closing_ends_them(expected, monkeypatch):
    model, follower = split()
    assert os.getpgid(follower.pid) != os.getpgid(0)  # so a terminal's Ctrl-C does not reach it
    assert {connection.laddr.ip for connection in follower.net_connections()} == {"127.0.0.1"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in(patch, model, Runner, "run", before=True)
        model.generate(IDS, 4)
    assert model.generate(IDS, 4).token_ids == expected
    time.sleep(0.1)
    busy = sum(follower.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(follower.cpu_times()[:2]) - busy < 0.05
    model.close()
    assert not follower.is_running()


def test_a_rank_that_dies_in_a_step_fails_callers_and_health(monkeypatch):
    from fastapi.testclient import TestClient

    (model, follower), run = split(), Runner.run
    with TestClient(create_app(model, ServerSettings("tiny"))) as client:
        assert client.get("/health").status_code == 200
        monkeypatch.setattr(Runner, "run", lambda *step: follower.kill() or run(*step))
        for _ in range(2):
            with pytest.raises(specloom.SpecloomError, match="rank 1 was killed by signal 9"):
                model.generate(IDS, 4)
        assert client.get("/health").status_code == 503
    assert not follower.is_running()


def test_followers_do_not_outlive_a_leader_that_is_killed(script, expected):
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leader:
        assert json.loads(leader.stdout.readline()) == expected
        (follower,) = psutil.Process(leader.pid).children()
        leader.kill()
    until(lambda: gone(follower))


def test_under_torchrun_the_script_speaks_once(script, expected):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    done = subprocess.run([*launcher, script], input="", capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


THREADS_AT_EXIT = """
import atexit, pathlib
threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print([name for name in map(pathlib.Path.read_text, threads.glob("*/comm")) if "gloo" in name]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads from /proc")
def test_no_thread_of_gloo_is_left_when_python_exits():
    program = [sys.executable, "-c", THREADS_AT_EXIT + SCRIPT]
    done = subprocess.run(program, input="", capture_output=True, text=True, timeout=3 * PATIENCE)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "[]"), done.stderr


def test_torchrun_must_have_started_as_many(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(specloom.SpecloomError, match="torchrun started 4"):
        specloom.from_config(CONFIG, tensor_parallel=2, **OPTIONS)
