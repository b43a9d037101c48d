"""Servers for tests: in a thread of this process, or in a process of their own whose answers a test can script.

As a program, this is `specloom`, except that a request whose seed has a file in the folder named first says the
tokens in that file.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

PATIENCE = 60  # seconds: only a failing test waits so long
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so at each call of /v1/completions


def until(condition, patience=PATIENCE, pause=0.01):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


@dataclass
class Address:
    port: int
    key: str | None = None

    def __post_init__(self):
        import httpx
        import openai

        url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # Certificates, which plain HTTP does not need, are slow to load. No proxy may take the traffic elsewhere.
        plain = {"verify": False, "trust_env": False, "timeout": PATIENCE}
        self.http = httpx.Client(base_url=url, headers=headers, **plain)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=self.key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**plain),
        )

    @cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(verify=False, trust_env=False, timeout=PATIENCE)
        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=self.key or "none", max_retries=0, http_client=http)

    def close(self):
        if "anthropic" in vars(self):
            self.anthropic.close()
        self.http.close()
        self.client.close()

    def metric(self, name):
        """`name` has its labels, as in the text."""
        lines = dict(line.rsplit(" ", 1) for line in self.http.get("/metrics").text.splitlines())
        return float(lines.get(f"specloom_{name}", 0))

    def connect(self, data=b"", receive_buffer=None):
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def head(self, *lines):
        key = [f"Authorization: Bearer {self.key}"] if self.key else []
        return "\r\n".join(["POST /v1/completions HTTP/1.1", "Host: test", *key, *lines, "", ""]).encode()

    def begin(self, receive_buffer=None, **body):
        """Sends a request for a completion, and reads nothing."""
        data = json.dumps(body).encode()
        return self.connect(self.head(f"Content-Length: {len(data)}") + data, receive_buffer)


@contextmanager
def answering(tokenizer, reply):
    """Every request in this process says `reply(prompt)`, and ends. Yields the list of the prompts so far, as text.

    A reply is text, or a list of texts and of functions, each of which holds the engine until it returns.
    """
    from specloom.engine.sampling.sampler import Sampler

    prompts = []
    original = Sampler.__init__

    def begin(self, options, prompt):
        original(self, options, prompt)
        prompts.append(tokenizer.decode(prompt))
        self.script = tokens(reply(prompts[-1]))

    def tokens(parts):
        for part in [parts] if isinstance(parts, str) else parts:
            if callable(part):
                part()
            else:
                yield from tokenizer.encode(part, add_special_tokens=False)
        yield tokenizer.eos_token_id

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__init__", begin)
        patch.setattr(Sampler, "accept", lambda self, *_: next(self.script))
        yield prompts


def xml_call(name, **arguments):
    """As Qwen3.5 writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def events_in(text):
    """The data of a stream's events. One that has a name must have it as its type too."""
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in event.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


@contextmanager
def in_thread(model, drain=PATIENCE, **settings):
    from specloom.serve.api.app import create_app
    from specloom.serve.running import Server, bind
    from specloom.serve.settings import ServerSettings

    with bind("127.0.0.1", 0) as listener:
        address = Address(listener.getsockname()[1], settings.get("api_key"))
        server = address.server = Server(create_app(model, ServerSettings("tiny", **settings)), listener, drain)
        thread = address.thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield address
        finally:
            address.close()
            server.handle_exit(0, None)
            server.handle_exit(0, None)
            thread.join(PATIENCE)


@contextmanager
def in_process(folder, scripts, key, *flags):
    log = scripts / "log"
    command = [sys.executable, __file__, scripts, "serve", folder, "--port", 0, "--device", "cpu", *flags]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "SPECLOOM_API_KEY": key, "PYTHONSAFEPATH": "1"}
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), env=variables, stderr=output) as process:
        try:
            while "/v1\n" not in (said := log.read_text()):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            address = Address(int(said.rpartition("http://127.0.0.1:")[2].partition("/")[0]), key)
            address.process, address.log = process, log
            yield address
            address.close()
        finally:
            process.kill()


def _scripted(folder):
    from specloom.cli.main import main
    from specloom.engine.sampling.sampler import Sampler

    original = Sampler.accept

    def draw(self, *arguments):
        if not hasattr(self, "script"):
            path = folder / f"{self.options.seed}.json"
            self.script = json.loads(path.read_text()) if path.exists() else None
        while self.script and isinstance(self.script[0], str):  # the name of a file to wait for
            until((folder / self.script.pop(0)).exists)
        return original(self, *arguments) if self.script is None else self.script.pop(0)

    Sampler.accept = draw
    main(sys.argv[2:])


if __name__ == "__main__":
    _scripted(Path(sys.argv[1]))
