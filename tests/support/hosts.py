"""Two hosts on one machine: network namespaces that are joined by a veth pair, and have no route to anything else.

`run` calls a function on the first host. The function starts programs on the second with `Hosts.start`.
`run_alone` calls one in a namespace that has only loopback.
"""

import importlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # from a range that is reserved for examples
INTERFACES = ("first0", "second0")

_LONGEST_RUN = 900  # seconds: only a failing test waits so long
# A namespace of process ids ends all of its processes with the first. The shell collects those that are orphaned.
_ISOLATED = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]
_ADD_VETH = f"ip link add name {INTERFACES[0]} type veth peer name {INTERFACES[1]}"


def run(function, *arguments):
    """Calls `function(hosts, *arguments)` in a new process. It must be in `support`, and arguments arrive as text."""
    _run("pair", function, arguments)


def run_alone(function, *arguments):
    """As `run`, but with no `hosts`. Returns what the function prints."""
    return _run("alone", function, arguments)


def _run(network, function, arguments):
    called = [function.__module__, function.__name__, *arguments]
    command = [*_unshare(), sys.executable, "-m", "support.hosts", network, *called]
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep to hold Ray's sockets
        # No proxy or cluster that the user has named may be passed on.
        variables = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        variables |= {"HOME": home, "TMPDIR": home, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=variables, cwd=home, capture_output=True, text=True, timeout=_LONGEST_RUN)
        logs = [f"--- {log.name}\n{log.read_text()}" for log in sorted(Path(home).glob("*.log"))]
    assert done.returncode == 0, "\n".join([*logs, done.stdout, done.stderr])
    return done.stdout


def _unshare():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("network namespaces cannot be made here: they need Linux, with unshare, nsenter and ip")
    for user in ([], ["--map-root-user"]):
        prefix = ["unshare", *user, *_ISOLATED]
        tried = subprocess.run([*prefix, *_ADD_VETH.split()], capture_output=True, text=True)
        if tried.returncode == 0:
            return prefix
    pytest.skip(f"network namespaces cannot be made here: {tried.stderr.strip()}")


class Hosts:
    """Host 0 is the one that this process is on."""

    def __init__(self):
        assert not _output("ip", "-oneline", "address"), "this is not a new network namespace"
        holder = ["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"]
        self._holder = subprocess.Popen(holder, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        _output(*_ADD_VETH.split(), "netns", str(self._holder.pid))
        for host in (0, 1):
            self.call(host, "ip", "address", "add", f"{ADDRESSES[host]}/30", "dev", INTERFACES[host])
            self.call(host, "ip", "link", "set", INTERFACES[host], "up")
            self.call(host, "ip", "link", "set", "lo", "up")
            routes = self.call(host, "ip", "route").splitlines()
            assert [route.split()[0] for route in routes] == ["192.0.2.0/30"]
        assert INTERFACES[1] not in dict(socket.if_nameindex()).values()

    def call(self, host, *command):
        return _output(*self._on(host), *command)

    def start(self, host, name, *command, **variables):
        """Its output goes to `NAME.log`, which a failing test shows."""
        with open(f"{name}.log", "w") as log:
            command = [*self._on(host), *map(str, command)]
            return subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)

    def host_of(self, process):
        network = os.readlink(f"/proc/{process.pid}/ns/net")
        return [os.readlink(f"/proc/{pid}/ns/net") for pid in (os.getpid(), self._holder.pid)].index(network)

    def _on(self, host):
        return ["nsenter", "--net", "--target", str(self._holder.pid)] if host else []


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _main(network, module, name, *arguments):
    if network == "pair":
        arguments = (Hosts(), *arguments)
    else:
        assert not _output("ip", "-oneline", "address"), "this is not a new network namespace"
        _output("ip", "link", "set", "lo", "up")
        assert not _output("ip", "route")
    getattr(importlib.import_module(module), name)(*arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
