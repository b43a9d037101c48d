"""What tests/serve/test_across_hosts.py runs on two hosts. Call these only through `hosts.run`."""

import json
import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from support import replicas
from support.hosts import ADDRESSES, INTERFACES
from support.replicas import PATIENCE, chat, listening

RAY_ADDRESS = f"{ADDRESSES[0]}:6379"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def _named(pattern):
    """The live processes whose command line matches. Only those of this test can be seen from here."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if re.search(pattern, " ".join(process.cmdline())):
                found.append(process)
    return found


def _torchrun(hosts, *arguments):
    """Starts one rank on each host, as docs/scaling.md does. Returns the two launchers."""
    launchers = []
    for host in (0, 1):
        flags = f"--nnodes 2 --nproc-per-node 1 --node-rank {host} --master-addr {ADDRESSES[0]} -m specloom"
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), *arguments]
        variables = {"GLOO_SOCKET_IFNAME": INTERFACES[host], "SPECLOOM_API_KEY": "sesame"}
        launchers.append(hosts.start(host, f"rank{host}", *command, **variables))
    return launchers


def ranks_serve_until_one_dies(hosts, folder, expected):
    """`expected` is JSON: the log-probabilities with which one rank continues "Hello"."""
    flags = ["--port", 0, "--served-name", "tiny", "--device", "cpu", "--memory", "64MiB"]
    launchers = _torchrun(hosts, "serve", folder, *flags)
    server = listening(launchers[0], Path("rank0.log"))
    (follower,) = psutil.Process(launchers[1].pid).children()
    assert hosts.host_of(follower) == 1
    assert "Serving" not in Path("rank1.log").read_text()

    body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(json.loads(expected), abs=1e-4)

    follower.kill()
    with pytest.raises(openai.InternalServerError, match="contact with a rank was lost"):
        chat(server, "Hi")
    assert server.http.get("/health").status_code == 503
    assert launchers[1].wait(PATIENCE) != 0


def _start_ray(hosts):
    """A cluster with one CPU on each host, so that each host gets one replica."""
    # Without this file, the head asks the clouds' metadata services where it is, even with usage reporting off.
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""  # or the head reports that reporting is off
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112
    # Without its dashboard's packages, Ray starts less. A busy machine would miss its fixed time limit for the rest.
    Path("hidden").mkdir()
    Path("hidden/aiohttp_cors.py").write_text("raise ModuleNotFoundError")
    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.abspath("hidden"), os.environ["PYTHONPATH"]])
    roles = ("--head --port 6379 --include-dashboard false --disable-usage-stats", f"--address {RAY_ADDRESS}")
    for host, role in enumerate(roles):
        flags = f"{role} --node-ip-address {ADDRESSES[host]} --num-cpus 1 --object-store-memory {2**27}"
        assert hosts.start(host, f"ray{host}", *RAY, "start", *flags.split()).wait(PATIENCE) == 0


def _replica_process(index):
    (process,) = _named(rf"ServeReplica:.*:replica-{index}")
    return process


def replicas_on_ray(hosts, folder):
    _start_ray(hosts)

    flags = ["--ray-address", RAY_ADDRESS, "--replicas", "1", "--dtype", 'é"\n']
    with replicas.started(folder, Path("refused.log"), *flags) as front:
        assert front.wait(PATIENCE) == 2
    said = Path("refused.log").read_text()
    assert re.search(r'^error: dtype must be auto, .*, not "é"\n +"\.$', said, re.MULTILINE), said
    assert "Traceback" not in said

    with replicas.started(folder, Path("front.log"), "--ray-address", RAY_ADDRESS) as front:
        server = listening(front, Path("front.log"))
        assert {hosts.host_of(_replica_process(index)) for index in (0, 1)} == {0, 1}
        replicas.answers_as_one_server(server)
        replicas.outlives_a_replica(server, _replica_process)
        replicas.drains_and_leaves_nothing(server, _named("ray::Serve"))
