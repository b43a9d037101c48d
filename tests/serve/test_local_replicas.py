"""`specloom serve --replicas` as real processes, where Ray cannot be imported."""

import os
import signal
import sys

import psutil
import pytest

from support import replicas
from support.replicas import alive, chat, each, listening, until


@pytest.fixture
def folder(tmp_path):
    return replicas.saved(tmp_path / "model")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def start(tmp_path, log):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "ray.py").write_text("raise ImportError('Ray is not installed')")
    path = os.pathsep.join(map(os.path.abspath, [tmp_path / "hidden", *sys.path]))
    return lambda folder, *flags: replicas.started(folder, log, *flags, PYTHONPATH=path)


def workers(front, count=2):
    """Once there are `count`, and each has begun to run its own program."""

    def found():
        children = [child for child in front.children() if "specloom.serve.replicas.worker" in child.cmdline()]
        return children if len(children) == count else None

    return until(found, pause=0.02)


def pauses_a_stream_that_is_not_read(server):
    endless = {"prompt": "a", "max_tokens": None, "ignore_eos": True}
    with server.begin(receive_buffer=1024, stream=True, logprobs=20, n=6, **endless) as client:
        until(lambda: sum(each(server, "sequences_paused")) == 6)
        generated = sum(each(server, "generated_tokens_total"))
        until(lambda: client.recv(2**20) and sum(each(server, "generated_tokens_total")) > generated, pause=0)
    until(lambda: sum(each(server, "queue_used")) == 0)


def test_the_life_of_two_replicas(start, folder, log):
    with start(folder) as front:
        server = listening(front, log)
        processes = sorted(workers(front), key=lambda process: (process.create_time(), process.pid))
        replicas.answers_as_one_server(server)
        pauses_a_stream_that_is_not_read(server)

        def process_of(index):
            if not alive(processes[index]):
                (processes[index],) = set(workers(front)) - set(processes)
            return processes[index]

        replicas.outlives_a_replica(server, process_of)
        assert "was killed by signal 9" in log.read_text()

        ports = [found.laddr for found in front.net_connections() if found.status == psutil.CONN_LISTEN]
        assert ports == [("127.0.0.1", server.port)]
        for process in processes:
            assert process.net_connections() == []
            assert "sesame" not in str(process.environ()) + str(process.cmdline())
        replicas.drains_and_leaves_nothing(server, processes)


def test_a_replica_whose_rank_dies_is_replaced_and_none_outlives_sigkill(start, folder, log):
    with start(folder, "--replicas", "1", "--tensor-parallel", "2") as front:
        server = listening(front, log)
        expected = chat(server, "Hi").choices[0].message.content
        (first,) = workers(front, 1)
        (rank,) = first.children()

        hidden = folder.rename(folder.with_name("elsewhere"))
        rank.kill()
        until(lambda: server.http.get("/health").status_code == 503)
        until(lambda: "did not load, and is tried again" in log.read_text())
        assert not alive(first) and "failed 3 health checks" in log.read_text()

        hidden.rename(folder)
        until(lambda: each(server, "replica_up")[0] == 1)
        assert chat(server, "Hi").choices[0].message.content == expected

        processes = front.children(recursive=True)
        assert len(processes) == 2
        front.kill()
        until(lambda: not any(map(alive, processes)))


@pytest.mark.parametrize(
    "number, status", [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_signal_during_loading_leaves_no_process(start, folder, log, number, status):
    with start(folder) as front:
        processes = workers(front)
        front.send_signal(number)
        assert front.wait(replicas.PATIENCE) == status
        until(lambda: not any(map(alive, processes)))
    assert "Traceback" not in log.read_text()


def test_a_replica_that_dies_during_loading_ends_the_command(start, folder, log):
    with start(folder) as front:
        doomed, other = workers(front)
        doomed.kill()
        assert front.wait(replicas.PATIENCE) == 2
    assert "error: a replica did not start" in log.read_text() and "killed by signal 9" in log.read_text()
    assert not alive(other)


def test_a_model_that_cannot_load_gives_the_error_of_a_single_server(start, folder, log, cli):
    broken = folder.rename(folder.with_name('"mödel"'))
    (broken / "config.json").write_text("{")
    with start(broken, "--replicas", "1") as front:
        processes = workers(front, 1)
        assert front.wait(replicas.PATIENCE) == 2
    assert "mödel" in log.read_text()
    assert log.read_text() == cli("serve", broken, "--port", 0).err
    assert not any(map(alive, processes))
