"""A server with two replicas, and the checks that it must pass whether they are local or on Ray."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import serving
from support.serving import Address

PATIENCE = 300  # seconds: each replica imports torch, perhaps on a busy machine
PAGE = "https://chat.example"
SYSTEM = {"role": "system", "content": "Answer in few words, and say so when you do not know. " * 6}

until = partial(serving.until, patience=PATIENCE, pause=0.25)


def saved(folder):
    """A chat model that two ranks can share."""
    from support import chatting, tiny  # they import torch, which the checks do without

    chatting.tokenizer().save_pretrained(folder)
    tiny.saved(folder, "qwen3", max_position_embeddings=4096, num_attention_heads=4, num_key_value_heads=2)
    return folder


def command(folder, *flags):
    common = "--replicas 2 --port 0 --device cpu --served-name tiny --max-queue 6 --max-body 64KiB --drain 600"
    endless_context = "--set max_position_embeddings=200000"  # an answer can outlast the test
    words = [*common.split(), *endless_context.split(), "--allow-origin", PAGE, *flags]
    return [sys.executable, "-m", "specloom", "serve", str(folder), *words]


@contextmanager
def started(folder, log, *flags, **variables):
    variables = os.environ | {"SPECLOOM_API_KEY": "sesame", "OMP_NUM_THREADS": "1"} | variables
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles its imports anew
    with log.open("w") as output:
        process = psutil.Popen(
            command(folder, *flags), env=variables, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
        print(log.read_text())


def listening(process, log):
    """The server's address, once it has printed it."""
    until(lambda: process.poll() is not None or "/v1\n" in log.read_text())
    assert process.poll() is None, log.read_text()
    server = Address(int(re.search(r":(\d+)/v1\n", log.read_text())[1]), "sesame")
    server.process = process
    server.log = log
    return server


def each(server, name, labels=""):
    """A metric of both replicas."""
    return [server.metric(f'{name}{{replica="{index}"{labels}}}') for index in (0, 1)]


def chat(server, *texts, **options):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    options = {"max_tokens": 4, "extra_body": {"ignore_eos": True}} | options
    return server.client.chat.completions.create(model="tiny", messages=[SYSTEM, *turns], **options)


def endless(server, text):
    stream = chat(server, text, max_tokens=None, stream=True)
    next(stream), next(stream)
    return stream


def completed(server):
    return [server.metric(f'requests_total{{outcome="completed",replica="{index}"}}') for index in (0, 1)]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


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
    assert completed(server) == [2, 2]
    for index in (0, 2, 3, 1):  # an order in which taking turns would miss
        second = chat(server, questions[index], "Yes.", "Why?")
        assert second.usage.prompt_tokens_details.cached_tokens > firsts[index].usage.prompt_tokens - 32
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, questions[0], stream=True))
    assert streamed == firsts[0].choices[0].message.content


def merges_the_metrics(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    names = [family.name for family in families]
    assert len(names) == len(set(names))
    for family in families:
        labelled = {"replica" in sample.labels for sample in family.samples}
        assert labelled <= {not family.name.startswith("specloom_http_responses")}, family.name
    assert each(server, "request_seconds_count") == completed(server)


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


def outlives_a_replica(server, process_of):
    """`process_of` finds a replica's process by its index."""
    doomed = endless(server, "The first.")
    index = each(server, "queue_used").index(1)
    spared = endless(server, "The second.")
    victim = process_of(index)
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
    assert process_of(index).pid != victim.pid
    for text in ("Afterwards.", "Later still."):
        chat(server, text)
    assert completed(server)[index] == 1


def drains_and_leaves_nothing(server, processes):
    stream = endless(server, "The last.")
    os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends it, to the whole group
    until(lambda: "Finishing the requests in hand" in server.log.read_text())
    assert next(stream).choices[0].finish_reason is None
    server.process.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert server.process.wait(PATIENCE) == 0
    until(lambda: not any(map(alive, processes)))
    assert "sesame" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def answers_as_one_server(server):
    """The server must not have answered anything yet."""
    keeps_the_key_and_the_limits(server)
    answers_a_named_page(server)
    keeps_conversations_where_they_began(server)
    merges_the_metrics(server)
    fills_the_queues_and_frees_them(server)
