"""Web pages: which are refused, and which get CORS answers. One engine and the front of replicas share the rules."""

import asyncio
import socket
from types import SimpleNamespace

import httpx
import pytest

import specloom
from specloom.errors import RequestError
from specloom.serve.api.origins import named_origins, own_hosts
from specloom.serve.api.service import Service
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.links import ResponsePart
from specloom.serve.settings import ServerSettings
from support.serving import in_thread

PAGE = "https://chat.example"
BODY = {"prompt": "a", "max_tokens": 2}
ALLOW = "access-control-allow-origin"


@pytest.fixture(scope="module")
def keyless(llama):
    with in_thread(specloom.load(llama), origins=named_origins([PAGE]), hosts=own_hosts("Box.lan")) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(llama):
    with in_thread(specloom.load(llama), origins=named_origins([PAGE]), api_key="sesame") as server:
        yield server


@pytest.fixture(params=["keyless", "keyed"])
def either(request):
    return request.getfixturevalue(request.param)


def post(server, origin, body=BODY, **headers):
    return server.http.post("/v1/completions", json=body, headers={"Origin": origin, **headers})


@pytest.mark.parametrize(
    "origin",
    [
        "https://site.example",
        "http://site.example:{port}",
        "http://localhost.site.example:{port}",
        "http://127.0.0.1.site.example:{port}",
        "http://localhost:{port}@site.example",
        "http://localhost:{port}0",
        "http://localhost:1",
        "http://localhost",
        "https://localhost:{port}",
        "http://chat.example",
        "https://chat.example:8443",
        "https://chat.example.site.example",
        "null",
        "*",
        "",
    ],
)
def test_a_foreign_page_is_refused_on_every_route_whatever_host_it_names(keyless, origin):
    origin = origin.format(port=keyless.port)
    headers = {"Origin": origin, "Host": origin.partition("//")[2] or "a", "Access-Control-Request-Method": "POST"}
    steps = keyless.metric("steps_total")
    for method in ("POST", "GET", "OPTIONS"):
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/models", "/metrics", "/health"):
            response = keyless.http.request(method, path, json=BODY, headers=headers)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (403, "origin_not_allowed")
            assert "--allow-origin" in error["message"] and ALLOW not in response.headers
    assert keyless.metric("steps_total") == steps


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]", "box.lan"])
def test_its_own_addresses_are_served(keyless, host):
    assert post(keyless, f"http://{host}:{keyless.port}").status_code == 200


def test_a_server_on_every_address_owns_them_all():
    assert {"127.0.0.1", socket.gethostname()} <= own_hosts("0.0.0.0")


def test_a_request_with_no_origin_is_served_whatever_its_host(either):
    response = either.http.post("/v1/completions", json=BODY, headers={"Host": "proxy.example"})
    assert response.status_code == 200 and ALLOW not in response.headers


def test_a_key_admits_any_origin_but_only_a_named_one_may_read(keyed):
    response = post(keyed, "https://site.example")
    assert response.status_code == 200 and ALLOW not in response.headers
    assert keyed.http.get("/health", headers={"Origin": "https://site.example", "Authorization": ""}).status_code == 200
    response = post(keyed, PAGE, Authorization="")
    assert (response.status_code, response.headers[ALLOW]) == (401, PAGE)


def test_a_named_page_gets_its_preflight_with_no_key(either):
    asked = {"Origin": PAGE, "Authorization": "", "Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization,content-type,x-stainless-lang"
    asked["Access-Control-Request-Private-Network"] = "true"
    response = either.http.options("/v1/chat/completions", headers=asked)
    assert (response.status_code, response.headers[ALLOW]) == (200, PAGE)
    assert "POST" in response.headers["access-control-allow-methods"]
    assert response.headers["access-control-allow-headers"] == asked["Access-Control-Request-Headers"]
    assert response.headers["access-control-allow-private-network"] == "true"


def test_a_named_page_may_read_answers_streams_and_errors(either, monkeypatch):
    responses = [post(either, PAGE, BODY | change) for change in ({}, {"stream": True}, {"n": 0}, {"model": "other"})]
    responses.append(either.http.get("/v1/completions", headers={"Origin": PAGE}))
    assert ALLOW not in either.http.post("/v1/completions", json=BODY | {"stream": True}).headers
    monkeypatch.setattr(Service, "prepare", lambda *_: 1 / 0)
    responses.append(post(either, PAGE, Connection="close"))
    assert [response.status_code for response in responses] == [200, 200, 400, 404, 405, 500]
    for response in responses:
        assert response.headers.get_list(ALLOW) == [PAGE] and response.headers["vary"] == "Origin"


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://Chat.Example/", PAGE),
        ("https://chat.example:443", PAGE),
        ("http://localhost:3000", "http://localhost:3000"),
        ("http://[0:0::1]:80", "http://[::1]"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
def test_an_origin_is_named_as_people_type_it(typed, sent):
    assert named_origins([typed]) == {sent}


@pytest.mark.parametrize(
    "typed",
    ["", "localhost:3000", "https://a.example/chat", "https://*.example", "http://a,http://b", "http://a:99999"],
)
def test_the_command_refuses_what_no_browser_would_send(refused, llama_folder, typed):
    assert "--allow-origin" in refused("serve", llama_folder, "--port", 0, "--allow-origin", typed)


def through_front(settings, origin):
    async def answer(route, body):
        yield None
        yield ResponsePart(200, [], b'{"data": [{"id": "tiny"}]}', False)

    async def run():
        app = front_app([SimpleNamespace(answer=answer)], settings)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8000")
        async with app.router.lifespan_context(app), client:
            response = await client.post("/v1/completions", json=BODY, headers={"Origin": origin})
            return response.status_code, response.headers.get(ALLOW)

    return asyncio.run(run())


@pytest.mark.parametrize("named", [PAGE, [PAGE]])
def test_the_front_of_replicas_keeps_the_origins_of_a_config_file(named):
    pytest.importorskip("ray.serve")
    from specloom.serve.replicas.ingress import checked

    _, settings = checked({"model": "tiny", "allow_origin": named})
    assert through_front(settings, PAGE) == (200, PAGE)
    assert through_front(settings, "http://localhost:8000") == (200, None)
    assert through_front(settings, "https://site.example") == (403, None)
    with pytest.raises(RequestError, match="allow-origin"):
        checked({"model": "tiny", "allow_origin": "chat.example"})


def test_a_star_names_every_page():
    assert through_front(ServerSettings("tiny", origins=named_origins(["*"])), PAGE) == (200, PAGE)
