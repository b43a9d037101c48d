"""Bad input, clients that stall or leave, and an engine that fails. The servers run in threads of this process."""

import json
import socket
import threading
from contextlib import ExitStack

import openai
import pytest

import specloom
from specloom.engine.execute.runner import Runner
from specloom.engine.model import engine_of
from specloom.engine.sampling.sampler import Sampler
from specloom.engine.stepper import Stepper
from specloom.serve.api import bodies
from specloom.serve.settings import MAX_DEPTH
from support import tiny
from support.serving import OLD_ROUTE, PATIENCE, in_thread, until

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True}
MAX_BODY = 20_000

pytestmark = OLD_ROUTE


@pytest.fixture(scope="module")
def model(_llama):
    """Its answers can go on for longer than any test."""
    return specloom.load(_llama[0], device="cpu", config_overrides={"max_position_embeddings": 100_000}, memory="400MB")


@pytest.fixture(scope="module")
def server(llama):
    with in_thread(specloom.load(llama), api_key="sesame", max_body=MAX_BODY) as address:
        yield address


@pytest.fixture
def start(model):
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(in_thread(model, **settings))
    with engine_of(model).held():  # it follows the cancellations
        assert engine_of(model).stepper.scheduler.idle


@pytest.fixture
def gate(monkeypatch, start):
    """Steps wait until it is set."""
    gate, run = threading.Event(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: gate.wait(PATIENCE) and run(*arguments))
    yield gate
    gate.set()


def error_of(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    (error,) = response.json().values()
    assert list(error) == ["message", "type", "param", "code"]
    assert error["type"] == {429: "rate_limit_error", 500: "server_error", 503: "server_error"}.get(
        status, "invalid_request_error"
    )
    return error


def rest_of(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def nested(depth):
    return '{"prompt": "a", "max_tokens": 1, "metadata": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "not valid JSON"),
        ('{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        ('{"prompt": "\\ud800"}', "not valid JSON"),
        ('{"prompt": "a", "stop": "\\udc00"}', "not valid JSON"),
        ('{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        ('{"prompt": "a", "repetition_penalty": 1e999}', "too large"),
        ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", "not valid JSON"),
        ('{"prompt": "a", "temperature": ' + "9" * 400 + "}", "temperature"),
        ('{"prompt": "a", "repetition_penalty": ' + "9" * 400 + "}", "repetition_penalty"),
        ('{"prompt": [' + "9" * 400 + "]}", "outside the vocabulary"),
        ("[]", "must be a JSON object"),
        (nested(MAX_DEPTH + 1), "more than 64 deep"),
        (nested(9000), "more than 64 deep"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_body_is_refused(server, body, words):
    assert words in error_of(server.http.post("/v1/completions", content=body), 400)["message"]


def test_the_limits_themselves_are_allowed(server):
    assert server.http.post("/v1/completions", content=nested(MAX_DEPTH).ljust(MAX_BODY)).status_code == 200
    done = server.client.completions.create(model="tiny", prompt=["a", "b"], n=128, max_tokens=0)
    assert [choice.index for choice in done.choices] == list(range(256))


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        *(("chat/", "messages", value) for value in (None, "Hi", [], ["Hi"], [{"role": "robot", "content": "a"}])),
        *(("", "prompt", value) for value in (None, 5, [], [[]], [1, "a"], [True], [1.0], HELLO, [HELLO])),
        *(("", "n", value) for value in (0, 129, "2", True, 1.5)),
        *(("", "stop", value) for value in (5, [5], "", ["a"] * 65)),
        ("", "model", 5),
        ("", "stream", "yes"),
        ("", "temperature", 2.5),
        ("", "temperature", "1"),
        ("", "top_p", -0.1),
        ("", "presence_penalty", 3),
        ("", "seed", 2**64),
        ("", "max_tokens", -1),
        ("", "logprobs", 21),
        ("", "suffix", "the end"),
        ("", "best_of", 3),
        ("", "temprature", 1),
        ("", "stream_options", {"usage": True}),
        ("chat/", "max_completion_tokens", 0),
        ("chat/", "logprobs", 2),
        ("chat/", "top_logprobs", 2),
        ("chat/", "logit_bias", {"5": 101}),
        ("chat/", "logit_bias", {"99999": 1}),
        ("chat/", "reasoning_effort", "some"),
        ("", "reasoning_effort", "low"),
        ("chat/", "modalities", ["text", "audio"]),
        ("chat/", "functions", [{"name": "f"}]),
        ("chat/", "echo", True),
        ("chat/", "chat_template", "{{ 7 * 7 }}"),
        ("chat/", "tools", {"type": "function"}),
        ("chat/", "response_format", {"type": "yaml"}),
        ("chat/", "response_format", {"type": "json_schema"}),
        ("chat/", "response_format", {"type": "json_schema", "json_schema": {"type": "string"}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_refused_by_name(server, route, name, value):
    body = ({"messages": HELLO} if route else {"prompt": "a"}) | {name: value}
    error = error_of(server.http.post(f"/v1/{route}completions", json=body), 400)
    assert error["param"].startswith(name) and name in error["message"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}, "image"),
        ({"messages": [{"role": "user", "content": 5}]}, "content"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "chat_template"),
        ({"tools": [{"type": "function"}]}, "name"),
        ({"tool_choice": "required"}, "tool"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "schema"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_the_engine_refuses_is_a_400_before_any_event(server, changes, words, stream):
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream} | changes)
    assert words in error_of(response, 400)["message"]


def test_harmless_parameters_and_neutral_values_change_nothing(server, llama):
    idle = {"user": "me", "metadata": {"a": "b"}, "store": True, "logit_bias": {}, "modalities": ["text"], "tools": []}
    idle |= {"best_of": 1, "n": None, "stop": None, "audio": None, "unheard_of": None, "top_logprobs": 0, "top_k": -1}
    idle |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": True}, "tool_choice": "none"}
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 6} | idle)
    assert response.json()["choices"][0]["message"]["content"] == llama.generate(HELLO, 6).text


def test_an_unknown_model_route_or_method_and_a_long_prompt_have_their_own_codes(server):
    def post(status, **body):
        return error_of(server.http.post("/v1/completions", json={"prompt": "a"} | body), status)

    assert post(404, model="other")["code"] == "model_not_found"
    assert post(400, prompt="a" * 200)["code"] == "context_length_exceeded"
    assert "may have 256" in post(400, prompt=["a"] * 3, n=100)["message"]
    assert "/v1/moderations" in error_of(server.http.post("/v1/moderations"), 404)["message"]
    assert error_of(response := server.http.get("/v1/completions"), 405) and response.headers["allow"] == "POST"
    assert error_of(server.http.post("/v1/completions", content="a", headers={"Content-Encoding": "gzip"}), 415)


@pytest.mark.parametrize(
    "header", ["", "sesame", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", b"Bearer \xe9"]
)
def test_every_path_but_health_and_the_page_needs_the_key(server, header):
    for path in (
        "/v1/models",
        "/v1/models/tiny",
        "/v1/completions",
        "/metrics",
        "/v1/responses",
        "/tokenize",
        "/docs",
        "/health/",
        "/health%2F..",
    ):
        for method in ("GET", "POST"):
            response = server.http.request(method, path, headers={"Authorization": header})
            assert error_of(response, 401)["code"] == "invalid_api_key"
    assert server.http.get("/health", headers={"Authorization": header}).json() == {"status": "ok"}


def test_a_large_body_is_refused_before_it_has_all_come(server):
    chunk = b"1000\r\n" + b" " * 0x1000 + b"\r\n"
    for begun in (server.head(f"Content-Length: {10**15}"), server.head("Transfer-Encoding: chunked") + chunk * 5):
        with server.connect(begun) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
    assert "20,000 bytes" in error_of(server.http.post("/v1/completions", content=b" " * 3_000_000), 413)["message"]


def test_a_vast_prompt_is_refused_without_being_tokenised_whole(llama, monkeypatch):
    def encode(text, **options):
        lengths.append(len(text))
        return original(text, **options)

    lengths, original, text = [], llama.tokenizer.encode, "a b " * 250_000
    monkeypatch.setattr(llama.tokenizer, "encode", encode)
    with in_thread(llama) as server:
        for route, body in (("", {"prompt": text}), ("chat/", {"messages": [{"role": "user", "content": text}]})):
            response = server.http.post(f"/v1/{route}completions", json=body)
            assert error_of(response, 400)["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < len(text) / 5


def test_unfinished_bodies_have_a_limit_together(server, monkeypatch):
    def ask(size=1000):
        return server.http.post(
            "/v1/completions", json={"prompt": "a", "max_tokens": 0, "user": "u" * size}
        ).status_code

    monkeypatch.setattr(bodies, "BODIES_AT_ONCE", 1)
    held = server.server.app.state.service.bodies
    with server.connect(server.head(f"Content-Length: {MAX_BODY}") + b" " * (MAX_BODY - 1)):
        until(lambda: held._held == MAX_BODY - 1)  # or it might be the one that is refused
        assert ask() == 429
        assert ask(size=1) == 200
    until(lambda: ask() == 200)


@pytest.mark.parametrize("key, value", [("images", ["aGk="]), ("audio", {"id": "a"}), ("function_call", {"name": "f"})])
def test_what_a_template_would_drop_from_a_message_is_refused(server, key, value):
    def ask(value):
        return server.http.post("/v1/chat/completions", json={"messages": [HELLO[0] | {key: value}], "max_tokens": 1})

    assert (refusal := ask(value)).status_code == 400 and key in refusal.json()["error"]["message"]
    assert ask(None).status_code == 200


def test_senders_that_stall_are_dropped(start):
    server = start(client_timeout=0.3)
    silent, headless = server.connect(), server.connect(b"POST /v1/completions HTTP/1.1\r\nHo")
    bodiless = server.connect(server.head("Content-Length: 50") + b"{")
    assert rest_of(silent) == rest_of(headless) == b"" and rest_of(bodiless).startswith(b"HTTP/1.1 408")


def test_a_reader_that_stalls_is_dropped_and_holds_up_no_other(start, model):
    server = start(client_timeout=1)
    with server.begin(receive_buffer=1024, stream=True, logprobs=20, n=4, **ENDLESS):
        until(lambda: server.metric("generated_tokens_total"))
        with server.begin(prompt="b", max_tokens=3) as other:
            assert other.recv(12) == b"HTTP/1.1 200"
        until(lambda: engine_of(model).stepper.scheduler.idle)
        assert server.metric('requests_total{outcome="disconnected"}') == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_memory_running_or_waiting(start, stream, monkeypatch):
    monkeypatch.setattr("specloom.engine.schedule.scheduler.MAX_SEQUENCES", 2)
    server = start()
    with server.begin(stream=stream, n=2, **ENDLESS):
        until(lambda: server.metric("sequences_running") == 2)
        with server.begin(stream=stream, **ENDLESS):
            until(lambda: server.metric("sequences_waiting") == 1)
        until(lambda: server.metric("sequences_waiting") == 0)
        assert server.metric('cache_pages{state="used"}') >= 2 and server.metric("queue_used") == 2
    until(lambda: server.metric('cache_slots{state="used"}') == 0)
    assert server.metric('cache_pages{state="used"}') == server.metric("queue_used") == 0
    assert server.metric('requests_total{outcome="disconnected"}') == 2


def test_a_full_queue_answers_429_until_there_is_room(start, gate):
    def ask(n):
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "n": n})

    server = start(max_queue=3)
    with server.begin(n=2, **ENDLESS):
        until(lambda: server.metric("queue_used") == 2)
        assert error_of(response := ask(2), 429)["code"] == "queue_full" and response.headers["retry-after"] == "1"
        assert error_of(ask(4), 400)["param"] == "n"  # no wait would help
        with server.begin(**ENDLESS):
            until(lambda: server.metric("queue_used") == 3)
            assert error_of(ask(1), 429) and server.http.get("/health").status_code == 200
    until(lambda: server.metric("queue_used") == 0)
    gate.set()
    assert len(ask(3).json()["choices"]) == 3


def test_a_stream_sends_keep_alives_through_a_long_prefill(start, gate, llama):
    server, body = start(keep_alive=0.02), {"prompt": "a", "max_tokens": 4, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        gate.set()
        *events, last = (line.removeprefix("data: ") for line in lines if not line.startswith(":"))
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == llama.generate("a", 4).text
    assert last == "[DONE]" and response.headers["content-type"].startswith("text/event-stream")


def test_a_request_that_fails_harms_no_other(start, monkeypatch, llama):
    def draw(self, *arguments):
        if self.options.seed == 13:
            raise RuntimeError("a secret")
        return original(self, *arguments)

    server, original, expected = start(), Sampler.accept, llama.generate("b", 40, ignore_eos=True).text
    monkeypatch.setattr(Sampler, "accept", draw)
    other = server.client.completions.create(
        model="tiny", prompt="b", max_tokens=9999, stream=True, extra_body={"ignore_eos": True}
    )
    assert (
        "secret"
        not in error_of(server.http.post("/v1/completions", json=ENDLESS | {"seed": 13, "n": 2}), 500)["message"]
    )
    with pytest.raises(openai.APIError, match="the server failed"):
        list(server.client.completions.create(model="tiny", prompt="a", seed=13, stream=True))
    with other:
        text = ""
        while len(text) < len(expected):
            text += next(other).choices[0].text
    assert text.startswith(expected.rstrip("\ufffd")) and server.http.get("/health").status_code == 200
    until(lambda: server.metric("sequences_running") == 0)  # the failed request's second choice too


@pytest.mark.parametrize(("owner", "name"), [(Stepper, "step"), (Runner, "run")], ids=["thread", "device"])
def test_a_dead_engine_fails_health_and_every_request(model, monkeypatch, owner, name):
    with in_thread(specloom.load(model, memory="400MB")) as server, server.begin(**ENDLESS) as waiting:
        stream = server.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
        until(lambda: server.metric("sequences_running") == 2)
        monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match=r"the engine has died|the server failed"):
            list(stream)
        assert waiting.recv(11) == b"HTTP/1.1 50"
        until(lambda: server.http.get("/health").status_code == 503)
        assert "died" in error_of(server.http.post("/v1/completions", json=ENDLESS), 503)["message"]
        assert server.metric("up") == 0


def test_a_step_that_hangs_fails_health_until_it_ends(start, gate):
    server = start(step_timeout=0.2)
    assert server.http.get("/health").status_code == 200
    with server.begin(prompt="a", max_tokens=1) as stuck:
        until(lambda: server.http.get("/health").status_code == 503)
        assert "--step-timeout" in error_of(server.http.get("/health"), 503)["message"]
        assert server.metric("up") == 0
        gate.set()
        assert stuck.recv(12) == b"HTTP/1.1 200"
    assert server.http.get("/health").status_code == 200


def test_a_stream_pauses_while_its_client_does_not_read(start):
    server = start()
    with server.begin(receive_buffer=1024, stream=True, logprobs=20, **ENDLESS) as client:
        until(lambda: server.metric("sequences_paused") == 1)
        generated = server.metric("generated_tokens_total")
        until(lambda: client.recv(2**20) and server.metric("generated_tokens_total") > generated, pause=0)


def test_a_drain_that_runs_out_tells_its_requests(start):
    server = start(drain=0.1)
    stream = server.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
    server.server.handle_exit(0, None)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    server.thread.join(PATIENCE)
    assert not server.thread.is_alive()


def test_a_model_with_no_tokenizer_takes_ids():
    model = specloom.from_config(tiny.config(), "cpu")
    with in_thread(model) as server:
        done = server.client.completions.create(model="tiny", prompt=[1, 2], max_tokens=3, logprobs=0)
        assert done.choices[0].logprobs.tokens == [f"token_id:{token}" for token in model.generate([1, 2], 3).token_ids]
        assert "no tokenizer" in error_of(server.http.post("/v1/completions", json={"prompt": "a"}), 400)["message"]


def test_metrics_show_the_expert_cache_only_where_there_is_one(server, tmp_path):
    tiny.saved(tmp_path, "qwen3_moe")
    model = specloom.load(tmp_path, device="cpu", expert_cache="1MB")
    with in_thread(model) as streaming:
        streaming.client.completions.create(model="tiny", prompt=[1, 2], max_tokens=8)
        found = [streaming.metric(f"expert_{name}_total") for name in ("cache_hits", "cache_misses", "read_bytes")]
    stats = engine_of(model).stats().experts
    assert found == [stats.hits, stats.misses, stats.bytes_read] and all(found)
    assert "expert" not in server.http.get("/metrics").text


def test_the_command_refuses_bad_options_before_it_loads(refused, llama_folder, monkeypatch):
    def serve(*flags):
        return refused("serve", llama_folder, "--port", 0, *flags)

    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in serve("--port", busy.getsockname()[1])
    assert "tool_format" in serve("--tool-format", "yaml") and "--max-body" in serve("--max-body", "big")
    assert "served name" in serve("--served-name", "") and "client_timeout" in serve("--client-timeout", "nan")
    monkeypatch.setenv("SPECLOOM_API_KEY", "")
    assert "API key" in serve()
