"""Routing, reservations and the front, with stand-ins for the replicas. No process is started."""

import asyncio
import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
import torch

from specloom.cli.main import main
from specloom.errors import RequestError, ResourceError
from specloom.kernels.cpu import threads
from specloom.serve.replicas import links
from specloom.serve.replicas.affinity import SLACK, Affinity, PromptKey
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.links import ResponsePart, ServeHandle
from specloom.serve.replicas.reservations import Reservation, gpus_of, keep_within, share_of
from specloom.serve.settings import ServerSettings

IDLE = {0: 0, 1: 0, 2: 0}
SYSTEM = "Be brief. " * 100


def as_chat(*turns):
    return {"messages": [{"role": "system", "content": SYSTEM}, *({"role": "user", "content": t} for t in turns)]}


def as_text(*turns):
    return {"prompt": SYSTEM + "".join(f"{turn}\n" for turn in turns)}


def as_ids(*turns):
    return {"prompt": [list(as_text(*turns)["prompt"].encode())]}


@pytest.mark.parametrize("form", [as_chat, as_text, as_ids])
def test_turns_stay_together_and_a_shared_system_prompt_draws_none(form):
    affinity = Affinity()
    homes = {name: affinity.choose(PromptKey(form(str(name))), IDLE) for name in range(30)}
    assert Counter(homes.values()) == {0: 10, 1: 10, 2: 10}
    for later in (["Why?"], ["Why?", "long " * 200], ["An edited turn."]):
        for name in sorted(homes, key=str):
            assert affinity.choose(PromptKey(form(str(name), *later)), IDLE) == homes[name]


def test_a_conversation_moves_from_a_far_busier_or_absent_replica_and_stays_moved():
    affinity = Affinity()
    assert affinity.choose(PromptKey(as_chat("a")), IDLE) == 0
    assert affinity.choose(PromptKey(as_chat("a", "b")), {0: 15 + SLACK, 1: 10}) == 0
    assert affinity.choose(PromptKey(as_chat("a", "b", "c")), {0: 16 + SLACK, 1: 10}) == 1
    assert affinity.choose(PromptKey(as_chat("a", "b", "c", "d")), IDLE) == 1
    assert affinity.choose(PromptKey(as_chat("a", "b", "c", "d")), {0: 3, 2: 1}) == 2


def test_the_least_recent_prompts_are_forgotten():
    affinity = Affinity(remembered=2)
    for name in "abac":
        affinity.choose(PromptKey(as_text(name)), {0: 0})
    assert [affinity.choose(PromptKey(as_text(name)), {0: 1, 1: 0}) for name in "acb"] == [0, 0, 1]


@pytest.mark.parametrize("request_", [{}, {"messages": 3}, {"messages": [None]}, {"prompt": []}, {"prompt": ""}])
def test_a_malformed_request_is_routed_and_draws_no_other(request_):
    affinity = Affinity()
    assert [affinity.choose(PromptKey(each), IDLE) for each in (request_, as_text("a"))] == [0, 1]


@pytest.mark.parametrize(
    "machines, count, loading, expected",
    [
        ([{"CPU": 16}], 3, {}, (5, 0)),
        ([{"CPU": 2}], 3, {}, (0.5, 0)),
        ([{"CPU": 8}, {"CPU": 8}], 3, {}, (4, 0)),
        ([{"CPU": 16, "GPU": 4}], 2, {}, (1, 1)),
        ([{"CPU": 16, "GPU": 4}], 2, {"tensor_parallel": 2}, (2, 2)),
        ([{"CPU": 16, "GPU": 1}], 3, {}, (1, 0.333)),
        ([{"CPU": 16, "GPU": 4}], 2, {"device": "cpu"}, (8, 0)),
    ],
)
def test_replicas_share_the_machines(machines, count, loading, expected):
    assert share_of(machines, sum(map(Counter, machines), Counter()), count, loading) == expected


@pytest.mark.parametrize(
    "loading, cpus, kind, words",
    [
        ({"tensor_parallel": 2}, None, ResourceError, "3 replicas need 2 GPUs each"),
        ({"device": "cuda:1"}, None, RequestError, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cpu"}, 5, ResourceError, "at most 4 for each"),
    ],
)
def test_what_cannot_be_placed_is_refused(loading, cpus, kind, words):
    with pytest.raises(kind, match=words):
        share_of([{"CPU": 8, "GPU": 3}] * 2, {"CPU": 16, "GPU": 6}, 3, loading, cpus)


@pytest.mark.parametrize(
    "gpus, expected", [(0, [[], [], []]), (0.5, [[0], [1], [0]]), (1, [[0], [1]]), (2, [[0, 1], [2, 3]])]
)
def test_local_replicas_get_gpus_in_turn(gpus, expected):
    present = 2 if gpus < 2 else 4
    assert [gpus_of(index, Reservation(1, gpus), present) for index in range(len(expected))] == expected


@pytest.mark.parametrize(
    "cpus, loading, thread_count, memory",
    [
        (4, {}, 2, 300),
        (4, {"tensor_parallel": 2}, 2, 150),
        (4, {"memory": "1GiB"}, 2, "1GiB"),
        (0.5, {}, 1, 37),
        (16, {}, 8, None),
    ],
)
def test_a_replica_keeps_to_its_share_of_the_cores_and_memory(cpus, loading, thread_count, memory, monkeypatch):
    chosen = []
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    limited = keep_within(Reservation(cpus, 0), {"CPU": 16, "memory": 1600}, loading)
    assert (chosen, limited) == ([thread_count], loading | {"device": "cpu", "memory": memory})


class Handle:
    """Stands in for Ray Serve's. Each answer yields or raises `events`. With none it is silent, as if dead."""

    def __init__(self, *events):
        self.events = events
        self.calls = 0
        self.cancelled = 0
        self.answer = SimpleNamespace(remote=self._answer)

    def options(self, stream):
        return self

    def _answer(self, route, body):
        if route == "/v1/models":
            card = ResponsePart(200, [], b'{"data": [{"id": "tiny"}]}', False)
            silent = self.calls and not self.events
            return Call([] if silent else [None, card], lambda: None)
        self.calls += 1
        return Call(self.events, self._cancel)

    def _cancel(self):
        self.cancelled += 1


class Call:
    def __init__(self, events, cancel):
        self._left = list(events)
        self.cancel = cancel

    async def __anext__(self):
        if not self._left:
            await asyncio.Event().wait()
        event = self._left.pop(0)
        if isinstance(event, Exception):
            raise event
        return event


def post(*handles):
    """The response to a request, and the status of /health after it."""

    async def run():
        app = front_app(list(map(ServeHandle, handles)), ServerSettings("tiny"))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://front")
        async with app.router.lifespan_context(app), client:
            response = await client.post("/v1/completions", json={"prompt": "a"})
            assert app.state.bridge.reserved == 0
            return response, (await client.get("/health")).status_code

    return asyncio.run(run())


def answering(status=200):
    return Handle(None, ResponsePart(status, [], b"fine", False))


@pytest.mark.parametrize(
    "events", [(), (RuntimeError(),), answering(429).events], ids=["silent", "dead engine", "full"]
)
def test_a_request_that_one_replica_did_not_take_goes_to_another(events, monkeypatch):
    monkeypatch.setattr(links, "SILENCE", 0.2)
    first = Handle(*events)
    response, health = post(first, answering())
    assert (first.calls, response.status_code, response.text, health) == (1, 200, "fine", 200)


def test_when_all_are_full_or_dead_the_client_is_told(monkeypatch):
    response, health = post(answering(429), answering(429))
    assert (response.status_code, response.headers["Retry-After"], health) == (429, "1", 200)
    monkeypatch.setattr(links, "HEARTBEAT", 600)
    response, health = post(Handle(RuntimeError()), Handle(RuntimeError()))
    assert (response.status_code, response.json()["error"]["code"], health) == (503, "unavailable", 503)


def test_a_request_under_which_a_replica_died_is_given_to_no_other():
    other = answering()
    response, health = post(Handle(None, OSError()), other)
    assert (response.status_code, response.json()["error"]["code"], other.calls, health) == (503, "unavailable", 0, 200)
    dying = Handle(None, ResponsePart(200, [], b"data: {}\n\n", True), OSError())
    first, error, last, _ = post(dying, other)[0].text.split("\n\n")
    assert (first, last, dying.cancelled) == ("data: {}", "data: [DONE]", 1)
    assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--replicas", "2", "--ray-address", "auto"], "pip install '.[ray]'"),
        (["--ray-address", "auto"], "pip install '.[ray]'"),
        (["--ray-address", "ray://head:10001"], "HOST:PORT"),
        (["--replica-cpus", "2"], "needs --replicas"),
        (["--replicas", "2", "--replica-cpus", "100000"], "fewer CPUs for each"),
        (["--replicas", "2", "--step-timeout", "0"], "step_timeout must be above 0"),
    ],
)
def test_flags_are_refused_before_a_replica_starts(flags, words, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "model", "--port", "0", *flags])
    assert words in capsys.readouterr().err


@pytest.fixture
def ingress():
    """Importing Ray starts nothing."""
    pytest.importorskip("ray.serve")
    from specloom.serve.replicas import ingress

    return ingress


@pytest.mark.parametrize(
    "args, words",
    [
        ({"api_key": "sesame"}, "api_key_env"),
        ({"replica": 2}, 'Did you mean "replicas"'),
        ({"replicas": 0}, "replicas"),
        ({"step_timeout": 0}, "step_timeout must be"),
        ({"max_body": "vast"}, "max_body must be a size"),
        ({"load": {"dtyp": "float32"}}, 'Did you mean "dtype"'),
        ({"load": {"kv_dtype": "int3"}}, "kv_dtype must be"),
        ({}, "config file"),
    ],
)
def test_the_builder_checks_its_args(ingress, args, words):
    with pytest.raises(RequestError, match=words) as refusal:
        ingress.application({"model": "tiny"} | args)
    assert "sesame" not in str(refusal.value)


def test_a_key_variable_that_is_named_must_be_set(ingress, monkeypatch):
    monkeypatch.delenv("TEAM_KEY", raising=False)
    with pytest.raises(RequestError, match="not set"):
        ingress.with_key(ServerSettings("tiny"), "TEAM_KEY")
    monkeypatch.setenv("TEAM_KEY", "sesame")
    assert ingress.with_key(ServerSettings("tiny"), "TEAM_KEY").api_key == "sesame"
