"""The life of `specloom serve --replicas 2`, as a program. It starts Ray, so it runs only where loopback is all."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import openai
import psutil
import pytest

from support import serving
from support.serving import Address

PATIENCE = 600  # seconds: each replica imports torch, perhaps on a busy machine
PAGE = "https://chat.example"
SYSTEM = {"role": "system", "content": "Answer in few words, and say so when you do not know. " * 6}

until = partial(serving.until, patience=PATIENCE, pause=0.25)


def each(server, name, labels=""):
    """A figure of both replicas."""
    return [server.metric(f'{name}{{replica="{index}"{labels}}}') for index in (0, 1)]


def chat(server, *texts, **options):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    options = {"max_tokens": 4, "extra_body": {"ignore_eos": True}} | options
    return server.client.chat.completions.create(model="tiny", messages=[SYSTEM, *turns], **options)


def endless(server, text):
    stream = chat(server, text, max_tokens=None, stream=True)
    next(stream), next(stream)
    return stream


def replica(process, index):
    def named(child):
        with suppress(psutil.Error):
            return re.search(rf"ServeReplica:.*:replica-{index}", " ".join(child.cmdline()))

    (found,) = filter(named, psutil.Process(process.pid).children(recursive=True))
    return found


def keeps_the_key_and_the_limits(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    for path, status in (("/health", 200), ("/metrics", 401), ("/-/routes", 401)):
        assert server.http.get(path, headers={"Authorization": ""}).status_code == status
    assert server.http.post("/v1/completions", content=b" " * 70_000).json()["error"]["code"] == "request_too_large"
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, "Hi", temperature=9)
    assert refusal.value.param == "temperature"


def answers_a_named_page(server):
    body = {"prompt": "a", "max_tokens": 2, "stream": True, "temperature": 9}
    response = server.http.post("/v1/completions", json=body, headers={"Origin": PAGE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (400, PAGE)


def keeps_conversations_where_they_began(server):
    questions = [f"{word} is the question that I have for you today. " * 3 for word in ("One", "Two", "Six", "Ten")]
    firsts = [chat(server, question) for question in questions]
    assert [server.metric(f'requests_total{{outcome="completed",replica="{n}"}}') for n in (0, 1)] == [2, 2]
    for index in (0, 2, 3, 1):  # an order in which taking turns would miss
        second = chat(server, questions[index], "Yes.", "Why?")
        assert second.usage.prompt_tokens_details.cached_tokens > firsts[index].usage.prompt_tokens - 32
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, questions[0], stream=True))
    assert streamed == firsts[0].choices[0].message.content


def fills_the_queues_and_frees_them(server):
    """Six on each replica are more than Serve lets in by default."""
    streams = [endless(server, f"Stream {index}.") for index in range(12)]
    until(lambda: each(server, "sequences_running") == [6, 6])
    with pytest.raises(openai.RateLimitError) as refusal:
        chat(server, "One too many.")
    assert refusal.value.response.headers["Retry-After"] == "1"
    for stream in streams:
        stream.close()
    until(lambda: each(server, "queue_used") == each(server, "cache_pages", ',state="used"') == [0, 0])


def outlives_a_replica(server, process):
    doomed = endless(server, "The first.")
    index = each(server, "queue_used").index(1)
    spared, victim = endless(server, "The second."), replica(process, index)
    assert each(server, "queue_used") == [1, 1]
    victim.kill()
    with pytest.raises(openai.APIError, match="replica that had this request has died"):
        list(doomed)
    for text in ("The first.", "A new one.", "And another."):
        assert chat(server, text).usage.completion_tokens == 4
    assert server.http.get("/health").status_code == 200
    assert each(server, "sequences_running")[1 - index] == 1 and next(spared).choices[0].finish_reason is None
    spared.close()

    until(lambda: each(server, "replica_up") == [1, 1])
    assert replica(process, index).pid != victim.pid
    for text in ("Afterwards.", "Later still."):
        chat(server, text)
    assert server.metric(f'requests_total{{outcome="completed",replica="{index}"}}') == 1


def listens_on_loopback_alone():
    listeners = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    hosts = {(ipaddress.ip_address(c.laddr.ip), " ".join(psutil.Process(c.pid).cmdline())[:150]) for c in listeners}
    exposed = [(host, name) for host, name in hosts if not (getattr(host, "ipv4_mapped", None) or host).is_loopback]
    assert len(hosts) > 3 and not exposed, exposed


def drains_and_leaves_nothing(server, process, log):
    stream, started = endless(server, "The last."), psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it: to Ray's processes too
    until(lambda: "Finishing the requests in hand" in log.read_text())
    assert next(stream).choices[0].finish_reason is None
    process.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert process.wait(PATIENCE) == 0
    until(lambda: not any(map(alive, started)))


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def main(folder, log):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may reach other machines from here"
    flags = "--replicas 2 --port 0 --device cpu --served-name tiny --max-queue 6 --max-body 64KiB --drain 600"
    command = [sys.executable, "-m", "specloom", "serve", folder, *flags.split(), "--allow-origin", PAGE]
    command += ["--set", "max_position_embeddings=200000"]  # an answer can outlast the test
    variables = os.environ | {"SPECLOOM_API_KEY": "sesame"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a dozen processes compiles Ray anew
    with log.open("w") as output:
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        until(lambda: process.poll() is not None or "/v1\n" in log.read_text())
        server = Address(int(re.search(r":(\d+)/v1\n", log.read_text())[1]), "sesame")
        keeps_the_key_and_the_limits(server)
        answers_a_named_page(server)
        keeps_conversations_where_they_began(server)
        fills_the_queues_and_frees_them(server)
        outlives_a_replica(server, process)
        listens_on_loopback_alone()
        drains_and_leaves_nothing(server, process, log)
        assert "sesame" not in log.read_text() and "Traceback" not in log.read_text()
    finally:
        print(log.read_text())
        with suppress(psutil.NoSuchProcess):
            for left in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    left.kill()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
