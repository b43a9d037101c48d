"""Images through the three APIs."""

import base64

import pytest

import specloom
from support import vision
from support.serving import in_thread

DATA = vision.file_of(vision.picture())
TEXT = {"type": "text", "text": "What?"}


def chat(url):
    return "/v1/chat/completions", {
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, TEXT]}]
    }


def responses(url):
    content = [{"type": "input_image", "image_url": url}, TEXT | {"type": "input_text"}]
    return "/v1/responses", {"input": [{"role": "user", "content": content}]}


def messages(url):
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, TEXT]
    return "/v1/messages", {"messages": [{"role": "user", "content": content}], "max_tokens": 6}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower")
    vision.saved(folder, "qwen3_5")
    model = specloom.load(folder)
    with in_thread(model) as server:
        yield model, server


def test_each_api_gives_the_answer_of_generate(served):
    model, server = served
    options = {"temperature": 0, "regex": "[a-z]{6}"}
    expected = model.generate([vision.user(DATA, "What?")], 6, **options).text
    assert expected != model.generate([vision.user(vision.picture(1), "What?")], 6, **options).text
    bodies = [
        server.http.post(route, json=body | options).json()
        for route, body in (api(vision.data_url(DATA)) for api in (chat, responses, messages))
    ]
    assert bodies[0]["choices"][0]["message"]["content"] == expected
    assert bodies[1]["output"][0]["content"][0]["text"] == expected
    assert bodies[2]["content"][0]["text"] == expected
    counted = server.http.post(
        "/v1/messages/count_tokens", json={"messages": messages(vision.data_url(DATA))[1]["messages"]}
    )
    assert counted.json()["input_tokens"] == bodies[0]["usage"]["prompt_tokens"]


def test_a_tools_result_may_hold_an_image(served):
    _, server = served
    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(DATA).decode()}}

    def tokens(*content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": list(content)}]}
        body = {"messages": [{"role": "user", "content": "Look."}, call, result], "max_tokens": 1}
        usage = server.http.post("/v1/messages", json=body).json()["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    assert tokens(TEXT, image) == tokens(TEXT) + 5 * 4


@pytest.mark.parametrize("api", [chat, responses, messages])
def test_no_url_is_fetched_no_path_is_read_and_bad_data_is_named(served, tmp_path, api):
    _, server = served
    (path := tmp_path / "photo.png").write_bytes(DATA)
    causes = dict.fromkeys((f"http://127.0.0.1:{server.port}/health", str(path), path.as_uri()), "fetch")
    causes |= {vision.data_url(DATA[:200]): "damaged", "data:image/png;base64,!!": "not valid base64"}
    for url, words in causes.items():
        route, body = api(url)
        response = server.http.post(route, json=body)
        assert response.status_code == 400
        assert words in response.json()["error"]["message"]
    for key in ("path", "image", "url"):
        body = {"messages": [{"role": "user", "content": [{"type": "image", key: str(path)}]}]}
        assert "no file is opened" in server.http.post("/v1/chat/completions", json=body).json()["error"]["message"]
