"""The work that a body can cause is bounded: by a refusal that comes before the work, or by doing it once."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specloom
from specloom.engine.chat.constraint import Constraints
from specloom.engine.chat.request import Requests
from specloom.engine.inputs import InputProcessor
from specloom.serve.api import bodies, service
from specloom.serve.api.completions.parameters import TextParameters
from specloom.serve.api.errors import ApiError
from specloom.serve.settings import MAX_MESSAGE, MAX_VALUES
from support.serving import in_thread

TEXTS = st.text('\\"[]{},:a')
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=20
)


@pytest.fixture(scope="module")
def server(llama):
    with in_thread(specloom.load(llama)) as address:
        yield address


def refusal(server, **body):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)


def size(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(size, value.values()))
    return 1 + sum(map(size, value)) if isinstance(value, list) else 1


@given(st.dictionaries(TEXTS, VALUES))
def test_keys_and_values_are_counted_exactly_whatever_the_strings_hold(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_VALUES", size(data))
        assert bodies.parse(json.dumps(data).encode()) == data
        patch.setattr(bodies, "MAX_VALUES", size(data) - 1)
        with pytest.raises(ApiError, match="keys and values"):
            bodies.parse(json.dumps(data).encode())


@pytest.mark.parametrize("item", [[], {}, "", [[[1]]], {"a": 1}], ids=str)
@pytest.mark.parametrize("name", ["prompt", "metadata"])
def test_too_many_strings_arrays_or_objects_are_refused_unparsed(server, monkeypatch, name, item):
    forbid(monkeypatch, bodies, "from_json")
    assert "over 250,000" in refusal(server, **{name: [item] * MAX_VALUES})["message"]


@pytest.mark.parametrize("name", ["stop", "metadata", "prompt"])
def test_too_many_numbers_are_refused_unvalidated(server, monkeypatch, name):
    forbid(monkeypatch, TextParameters, "of")
    assert "over 250,000" in refusal(server, **{name: [0.5] * MAX_VALUES})["message"]


@pytest.mark.parametrize("prompt", [[1] * MAX_VALUES, [[1] * MAX_VALUES] * 2], ids=["one", "two"])
def test_token_ids_are_held_to_the_context_alone_and_not_read_past_it(server, monkeypatch, prompt):
    forbid(monkeypatch, Requests, "make")
    assert refusal(server, prompt=prompt)["code"] == "context_length_exceeded"


def test_unknown_keys_make_one_error():
    unknown = {f"key{index}": 1 for index in range(1000)}
    for data in (unknown, {"stream_options": unknown}, {"response_format": {"type": "text"} | unknown}):
        with pytest.raises(ValueError, match=r"^1 validation error .*\n.*key0"):
            TextParameters.model_validate({"prompt": "a"} | data)


@pytest.mark.parametrize(
    "body", [{"prompt": [10**4000]}, {"k" * 10**5: 1}, {"suffix": "s" * 10**5}], ids=["number", "key", "value"]
)
def test_an_error_does_not_repeat_a_long_input(server, body):
    error = refusal(server, **body)
    assert len(error["message"]) <= MAX_MESSAGE and len(error["param"] or "") <= 100


def test_echo_is_bounded_before_the_prompts_are_tokenised(server, monkeypatch):
    forbid(monkeypatch, Requests, "make")
    error = refusal(server, prompt=["a" * 2**17, "b" * (2**17 + 1)], n=128, echo=True)
    assert error["param"] == "echo" and "33,554,432" in error["message"]


def test_the_scores_of_prompts_are_bounded_before_a_sequence_is_made(server, monkeypatch):
    body = {"prompt": ["abc", "de"], "n": 2, "echo": True, "logprobs": 4, "max_tokens": 0}
    monkeypatch.setattr(service, "MAX_PROMPT_LOGPROBS", 5 * 2 * 5)
    assert server.http.post("/v1/completions", json=body).status_code == 200
    forbid(monkeypatch, InputProcessor, "job")
    assert "60 log-probabilities" in refusal(server, **body | {"logprobs": 5})["message"]


def test_a_schema_is_compiled_once_for_all_prompts_and_holds_each(server, monkeypatch):
    compiled = []
    make = Constraints.make
    monkeypatch.setattr(Constraints, "make", lambda *arguments: compiled.append(1) or make(*arguments))
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "yes"}}}
    response = server.http.post("/v1/completions", json={"prompt": ["a", "b", "c"], "n": 2, "response_format": form})
    assert [json.loads(choice["text"]) for choice in response.json()["choices"]] == ["yes"] * 6
    assert len(compiled) == 1
