"""What chat completions, Anthropic's messages and OpenAI's responses all do, and then what is particular to each."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specloom
from specloom.serve.api import service
from specloom.serve.api.app import create_app
from specloom.serve.api.catalog import as_completion
from specloom.serve.api.errors import ApiError
from specloom.serve.api.tools import CustomInput
from specloom.serve.replicas.affinity import PromptKey
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.replica import Replica
from specloom.serve.settings import ServerSettings
from support import chatting
from support.apis import Chat, Messages, Responses, Turn, checked_responses_event
from support.chatting import tool, user
from support.serving import PATIENCE, answering, events_in, in_thread, until, xml_call

CONTEXT = 4096
CODE = '  say("é\\n")\n\t<b>'
TOOLS = [tool("write-file", text={"type": "string"}, line={"type": "integer"}), tool("wait")]
THOUGHT = "<think>\nHmm.\n</think>\n\n"
CALLS = xml_call("write-file", text=CODE, line=4) + "\n" + xml_call("wait")
CALLED = [("write-file", {"text": CODE, "line": 4}), ("wait", {})]
HEADER = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={};"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}

every_api = pytest.mark.parametrize("api", [Chat, Messages, Responses])
agents_apis = pytest.mark.parametrize("api", [Messages, Responses])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return specloom.load(chatting.saved(tmp_path_factory.mktemp("chat")), device="cpu")


@pytest.fixture(scope="module")
def server(model):
    with in_thread(
        model, api_key="sesame", tool_format="xml", max_body=200_000, max_queue=2, keep_alive=0.2
    ) as address:
        yield address


@pytest.fixture
def says(model):
    """says(*replies) has the model give them in turn, and then the last one again. It returns the prompts so far."""
    with ExitStack() as scripts:

        def script(*replies):
            left = list(replies)
            return scripts.enter_context(answering(model.tokenizer, lambda _: left.pop(0) if left[1:] else left[0]))

        yield script


@pytest.fixture
def prompt_of(server, says):
    prompts = says("")

    def ask(api, **body):
        response = server.http.post(api.route, json=body)
        assert response.status_code == 200, response.text
        return prompts[-1]

    return ask


@pytest.fixture
def go():
    event = threading.Event()
    yield event
    event.set()


def refusal(server, api, body, status=400, **options):
    """The error's message, once its shape is seen to be this API's."""
    response = server.http.post(api.route, json=body, **options)
    assert response.status_code == status, response.text
    error = response.json()
    if api is Messages:
        assert (list(error), list(error["error"])) == (["type", "error"], ["type", "message"])
    else:
        assert (list(error), list(error["error"])) == (["error"], ["message", "type", "param", "code"])
    return error["error"]


# All three


@every_api
@streamed_or_not
def test_a_tool_loop_runs_and_gives_the_model_the_same_prompts(server, model, says, api, stream):
    system = f"Be brief, {api.__name__} {stream}."
    prompts = says(f"{THOUGHT}Writing.\n{CALLS}", "Done 😀")
    chat = api(server, stream, system, TOOLS)
    first = chat.say("Write it.")
    second = chat.give("written", "waited")
    assert first == Turn("Hmm.", "Writing.", CALLED, api.called)
    assert second == Turn("", "Done 😀", [], api.stopped)
    assert (first.prompt_tokens, second.new_tokens) == (len(model.tokenizer.encode(prompts[0])), 10)
    assert first.prompt_tokens * 0.9 < second.cached_tokens < second.prompt_tokens

    calls = [{"id": name, "function": {"name": name, "arguments": values}} for name, values in CALLED]
    messages = [
        {"role": "system", "content": system},
        *user("Write it."),
        {"role": "assistant", "reasoning_content": "Hmm.", "content": "Writing.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "write-file", "content": "written"},
        {"role": "tool", "tool_call_id": "wait", "content": "waited"},
    ]
    model.generate(messages, 1, tools=TOOLS, tool_format="xml")
    assert prompts[1] == prompts[2]


@every_api
def test_arguments_reach_the_client_while_the_call_is_being_written(server, says, go, api):
    def received(text):
        parts.append(text)
        if "first half" in "".join(parts):
            go.set()

    parts = []
    before, after = xml_call("write-file", text="first half, and the second").split("second")
    says([before, lambda: go.wait(PATIENCE) or 1 / 0, "second" + after])
    turn = api(server, True, tools=TOOLS, on_arguments=received).say("Write.")
    assert turn.calls == [("write-file", {"text": "first half, and the second"})]
    assert json.loads("".join(parts)) == turn.calls[0][1]


@every_api
@pytest.mark.parametrize("is_cut", [True, False], ids=["cut off", "malformed"])
def test_a_broken_call_comes_back_as_text_and_can_be_replayed(server, model, says, go, api, is_cut):
    begun = "<tool_call>\n<function=write-file>\n<parameter=text>\nDear harbour master"
    options = {api.limit: len(model.tokenizer.encode(begun)) + 1} if is_cut else {}
    says([begun, lambda: go.wait(PATIENCE), ","])
    streamed = api(server, True, tools=TOOLS, on_arguments=lambda text: go.set())
    turns = [chat.say("Write.", **options) for chat in (streamed, api(server, False, tools=TOOLS))]
    for turn in turns:
        assert (turn.text, turn.end) == (begun + ",", api.cut if is_cut else api.stopped)
    # A stream cannot take back what it has begun, but the arguments never become whole.
    assert turns[0].calls == {Chat: [("write-file", None)], Messages: [("write-file", {})], Responses: []}[api]
    assert turns[1].calls == []
    assert streamed.say("Again.").text == begun + ","


@pytest.mark.parametrize(
    ("api", "sign"),
    [(Chat, '"delta":{"content":""}'), (Messages, "event: ping"), (Responses, "event: response.in_progress")],
)
def test_a_silent_stream_sends_the_events_that_its_clients_wait_for(server, says, go, api, sign):
    says([lambda: go.wait(PATIENCE), "Yes"])
    with server.http.stream("POST", api.route, json=api.body(stream=True)) as response:
        signs = (line for line in response.iter_lines() if sign in line)
        assert len([next(signs), next(signs), next(signs)]) == 3
    go.set()
    until(lambda: server.metric("queue_used") == 0)
    says([lambda: threading.Event().wait(0.5), "Yes"])
    assert api(server, True).say("Hi") == Turn("", "Yes", [], api.stopped)


@every_api
def test_a_header_in_the_system_text_is_left_out_of_the_prompt(server, says, api):
    prompts = says("Yes")
    systems = ["Be brief.", HEADER.format("1a2b3") + "\nBe brief."]
    if api is not Responses:
        systems.append([{"type": "text", "text": text} for text in (HEADER.format("ffff0"), "Be brief.")])
    for system in systems:
        api(server, system=system).say(HEADER)
    assert len(set(prompts)) == 1 and prompts[0].count("billing") == 1  # a user's text stays


@agents_apis
def test_errors_have_the_shape_of_their_api(server, says, go, api):
    def kind(*arguments, **options):
        return refusal(server, api, *arguments, **options)["type"]

    found = [
        kind({}, 400),
        kind(api.body(), 401, headers={"Authorization": ""}),
        kind(api.body(model="other"), 404),
        kind(api.body("a" * 200_000), 413),
    ]
    says([lambda: go.wait(PATIENCE)])
    with server.begin(prompt="a", n=2):
        until(lambda: server.metric("queue_used") == 2)
        found.append(kind(api.body(), 429))
    go.set()
    until(lambda: server.metric("queue_used") == 0)
    says([lambda: 1 / 0])
    found.append(kind(api.body(), 500))
    if api is Messages:
        expected = ["authentication_error", "not_found_error", "request_too_large", "rate_limit_error", "api_error"]
    else:
        expected = [*["invalid_request_error"] * 3, "rate_limit_error", "server_error"]
    assert found == ["invalid_request_error", *expected]


@every_api
def test_an_error_in_a_stream_is_raised_by_the_client(server, says, api):
    says(["Begun", lambda: 1 / 0])
    with pytest.raises((openai.APIError, anthropic.APIError), match="the server failed"):
        api(server, True).say("Hi")


@every_api
@streamed_or_not
def test_an_overflow_is_told_in_the_words_that_agents_look_for(server, api, stream):
    error = refusal(server, api, api.body("a" * 5000, stream=stream))
    if api is Messages:
        tokens, most = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
        assert 5000 < int(tokens) < 5050 and int(most) == CONTEXT - 1
    else:
        assert error["code"] == "context_length_exceeded"
        assert f"maximum context length is {CONTEXT} tokens" in error["message"]


@agents_apis
def test_the_key_may_be_in_either_header_and_a_foreign_page_is_refused(server, model, says, api):
    def status(**headers):
        return server.http.post(api.route, json=api.body(), headers=headers).status_code

    says("Yes")
    assert status(Authorization="", **{"x-api-key": "sesame"}) == status(**{"x-api-key": "other"}) == 200
    assert status(Authorization="", **{"x-api-key": "sesam"}) == 401
    with in_thread(model) as keyless:
        assert "--allow-origin" in refusal(keyless, api, api.body(), 403, headers={"Origin": "http://a.b"})["message"]


@agents_apis
def test_fields_that_change_no_answer_are_accepted_and_so_are_new_ones(prompt_of, api):
    idle = {"metadata": {"user_id": "me"}, "service_tier": "auto", "store": True, "n": 1, "added_next_year": {"a": 1}}
    idle |= {
        Messages: {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        Responses: {"client_metadata": {}, "text": {"verbosity": "low"}, "tools": [{"type": "web_search"}]},
    }[api]
    assert prompt_of(api, **api.body(**idle)) == prompt_of(Chat, **Chat.body(verbosity="low"))


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        (Messages, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (Messages, {"container": "c"}, "container"),
        (Messages, {"n": 2}, "n: 2"),
        (Messages, {"stop": ["a"]}, '"stop"'),
        (Messages, {"temprature": 1}, 'Did you mean "temperature"'),
        (Messages, {f"new{index}": 1 for index in range(40)}, "new32"),
        (Messages, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0"),
        (Messages, {"output_config": {"task_budget": {"total": 5}}}, "output_config.task_budget"),
        (Messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        (Messages, {"tools": [{"name": "a"}]}, 'tools.0 needs "input_schema"'),
        (Messages, {"tools": [{"name": "a", "input_schema": {}}] * 2}, "two tools"),
        (Messages, {"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice"),
        (Messages, {"thinking": {"type": "deep"}}, "thinking.type"),
        (Messages, {"system": 5}, "system: 5"),
        (Messages, {"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        (Messages, {"messages": [{"role": "user"}]}, 'messages.0 needs "content"'),
        (Messages, {"messages": user([IMAGE])}, "messages.0.content.0: image input"),
        (
            Messages,
            {"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])},
            "messages.0.content.0: image input",
        ),
        (Messages, {"messages": user([{"type": "document", "source": {"type": "url"}}])}, "source.type"),
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (Responses, {"conversation": "c"}, "conversation"),
        (Responses, {"background": True}, "background"),
        (Responses, {"truncation": "auto"}, "truncation"),
        (Responses, {"prompt": {"id": "p"}}, '"prompt"'),
        (Responses, {"max_tokens": 5}, '"max_tokens"'),
        (Responses, {"top_logprobs": 2}, "top_logprobs"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include"),
        (Responses, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (Responses, {"tools": [{"type": "file_search"}]}, "tools.0.type"),
        (Responses, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        (Responses, {"input": []}, "input"),
        (Responses, {"input": [{"type": "item_reference", "id": "a"}]}, "input.0.type"),
        (Responses, {"input": user([{"type": "input_image", "image_url": "data:,"}])}, "content.0: image input"),
        (Responses, {"input": user([{"type": "input_file", "file_id": "a"}])}, "content.0: file input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_answer_or_is_malformed_is_refused_by_name(server, api, fields, words):
    assert words in refusal(server, api, api.body() | fields)["message"]


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        (Chat, {"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        (Chat, {"min_tokens": 3, "logit_bias": {"5": 1}}, {"min_tokens": 3, "logit_bias": {5: 1}}),
        (Chat, {"stop_token_ids": [7], "regex": "a+"}, {"stop_token_ids": [7], "regex": "a+"}),
        (
            Chat,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}},
            {"json_schema": {"type": "object"}},
        ),
        (Messages, {"top_k": 3, "temperature": 0.5}, {"top_k": 3, "temperature": 0.5}),
        (Messages, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "low"}),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 31999}}, {"reasoning_effort": "high"}),
        (Messages, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        (
            Messages,
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}},
            {"json_schema": {"const": 1}},
        ),
        (
            Messages,
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (Responses, {"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        (
            Responses,
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1}}}},
            {"json_schema": {"const": 1}},
        ),
        (Responses, {"max_output_tokens": 7, "top_p": 0.5}, {"max_new_tokens": 7, "top_p": 0.5}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_parameters_become_the_options_of_generate(server, monkeypatch, api, fields, expected):
    def requests(prompts, options):
        found.update(options)
        raise ApiError(400, "seen")

    found = {}
    monkeypatch.setattr(service.inputs_of(server.server.app.state.service.model), "requests", requests)
    refusal(server, api, api.body(**fields))
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (Messages, {"type": "tool", "name": "wait"}),
        (Responses, {"type": "function", "name": "wait"}),
        (Responses, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wait"}]}),
        (Chat, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[1]]}}),
    ],
)
def test_a_forced_call_binds_a_model_that_talks_nonsense(server, api, choice):
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    turn = api(server, tools=TOOLS).say("Hi", tool_choice=choice, extra_body=extra, **{api.limit: 200})
    assert turn.calls[0] == ("wait", {})


def mutants(value):
    """`value` with one of its parts replaced by something of another type."""
    yield from (None, 1, "a", [], [{}], {"type": []})
    for key, child in enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ():
        for other in mutants(child):
            changed = value.copy()
            changed[key] = other
            yield changed


FULL = {
    Chat: {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "f", "input": "a"}}]},
        ],
        "tools": [{"type": "custom", "custom": {"name": "f", "format": {"grammar": {"definition": "a"}}}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"type": "custom"}]}},
    },
    Messages: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "specloom:é"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": {}, "defer_loading": True}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
    Responses: {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "specloom:/w=="},
            {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": {"type": "custom", "name": "f", "namespace": "n"},
        "text": {"format": {"type": "text"}},
    },
}


@every_api
def test_a_value_of_the_wrong_type_anywhere_is_a_400_or_is_answered(server, api):
    kind = service.PARAMETERS[api.route]
    refused = 0
    for body in filter(lambda body: isinstance(body, dict), mutants(FULL[api])):
        try:
            asked = kind.of(body)
            server.server.app.state.service.prepare(asked, asked.query())
        except ApiError as error:
            assert error.status == 400
            refused += 1
    assert refused > 100


# Anthropic's


@streamed_or_not
def test_a_message_says_why_it_stopped(server, says, stream):
    def stop(text="Hi", **options):
        chat = Messages(server, stream)
        return chat.say(text, **options).text, chat.last.stop_reason, chat.last.stop_sequence

    says("one END two" * 9)
    assert stop(stop_sequences=["zz", "END"]) == ("one ", "stop_sequence", "END")
    assert stop(max_tokens=2) == ("on", "max_tokens", None)
    assert stop("a" * (CONTEXT - 30))[1] == "model_context_window_exceeded"


@streamed_or_not
def test_omitted_thinking_is_hidden_from_the_client_but_not_from_the_next_turn(server, says, stream):
    prompts = says(THOUGHT + CALLS, "Done")
    chat = Messages(server, stream, tools=TOOLS)
    assert chat.say("Hi", thinking={"type": "adaptive", "display": "omitted"}).reasoning == ""
    chat.give("a", "b")
    assert "Hmm." in prompts[1]


def test_a_last_message_of_the_assistant_is_continued(server, says):
    prompts = says(" blue.")
    chat = Messages(server)
    chat.history = [*user("Colour?"), {"role": "assistant", "content": "It is"}]
    assert chat.ask().text == " blue." and prompts[0].endswith("It is")


def test_blocks_become_the_text_and_tools_that_they_stand_for(prompt_of):
    def text(words):
        return {"type": "text", "text": words}

    def tools(*names):
        return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]

    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    declared = [{"name": name, "input_schema": {}, "defer_loading": name > "b"} for name in "abcde"]
    found = {"type": "tool_reference", "tool_name": "d"}
    document = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Body"}}
    messages = [
        *user([document, text("Hi")]),
        {"role": "system", "content": "Expired", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]},
        *user([text("Then"), {"type": "tool_result", "tool_use_id": "1", "content": [found], "is_error": True}]),
        {"role": "system", "content": [text("Note"), change("tool_addition", "c"), change("tool_removal", "b")]},
    ]
    expected = [
        *user("Title\nBody\nHi"),
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"name": "a", "arguments": {}}}]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: The tool d is now among your tools."},
        *user("Then"),
        {"role": "system", "content": "Note"},
    ]
    assert prompt_of(Messages, messages=messages, tools=declared) == prompt_of(
        Chat, messages=expected, tools=tools("a", "d", "c")
    )


def test_tokens_are_counted_as_a_request_would_have_them_and_past_the_context(server, says, monkeypatch):
    def count(text):
        return server.anthropic.messages.count_tokens(**chat.request() | {"messages": user(text)}).input_tokens

    says("Yes")
    chat = Messages(server, system="Be brief.", tools=TOOLS)
    assert count("Hi") == chat.say("Hi").prompt_tokens == count("Hi" + "a" * 70_000) - 70_000
    monkeypatch.setattr(service, "MAX_COUNTED", 100)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        count("a" * 70_000)


def test_anthropics_client_reads_the_models_and_their_errors(server):
    (card,) = server.anthropic.models.list()
    assert (card.id, card.max_input_tokens, card.context_length) == ("tiny", CONTEXT, CONTEXT)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.models.retrieve("other")
    assert server.http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


# OpenAI's

PATCH = '*** Begin\n+ "é"\t\\n\x01'
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}},
    {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [{"type": "function", "name": "get"}]},
    {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}},
]


def test_every_event_of_a_response_has_its_type_and_they_add_up_to_its_items(server, says):
    calls = [xml_call("patch", input=PATCH), xml_call("goals__get"), xml_call("tool_search", query="mail")]
    prompts = says(THOUGHT + "On it.\n" + "\n".join(calls))
    body = {"input": user(), "tools": CODEX_TOOLS, "include": ["reasoning.encrypted_content"]}
    events = events_in(server.http.post(Responses.route, json=body | {"stream": True}).text)
    assert [checked_responses_event(event).sequence_number for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    written = [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) for item in output
    ]
    assert written == ["Hmm.", "On it.", PATCH, "{}", ""]
    for items in (output, server.http.post(Responses.route, json=body).json()["output"]):
        thought, _, patch, get, search = items
        assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", PATCH)
        assert (get["type"], get["namespace"], get["name"]) == ("function_call", "goals", "get")
        assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "mail"})
    assert GRAMMAR["definition"] in prompts[0] and "Aims." in prompts[0]

    del thought["content"]  # as some clients return it
    results = [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "patched"},
        {"type": "function_call_output", "call_id": get["call_id"], "output": [{"type": "input_text", "text": "none"}]},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [{"type": "function", "name": "send"}]},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "sort"}]},
    ]
    server.http.post(Responses.route, json=body | {"input": [*user(), *items, *results]}).raise_for_status()
    offered, _, history = prompts[-1].partition("user:")
    assert re.findall(r'"name": "(\w+)"', offered) == ["patch", "goals__get", "tool_search", "send", "sort"]
    assert re.search(r"Hmm\..*On it\..*patch.*Begin.*goals__get.*mail.*patched.*none.*send", history, re.DOTALL)
    assert history.count("assistant:") == 2


def test_a_custom_call_that_breaks_in_a_stream_has_no_input_to_run(server, says, go):
    begun = xml_call("patch", input="Delete everything but").partition("\n</parameter>")[0]
    says([begun, lambda: go.wait(PATIENCE)])
    events = []
    for event in server.client.responses.create(model="tiny", input="Hi", tools=CODEX_TOOLS, stream=True):
        events.append(event)
        if event.type == "response.custom_tool_call_input.delta":
            go.set()
    call, _ = (event.item for event in events if event.type == "response.output_item.done")
    assert (call.input, call.status, events[-1].response.output_text) == ("", "incomplete", begun)


@given(st.text('"\\u0aé😀\n\x01}'), st.integers(1, 9), st.sampled_from(["input", "patch"]), st.booleans())
def test_a_custom_input_is_the_same_however_its_arguments_are_cut(text, size, key, has_others):
    others = {"z": "1"} if has_others else {}
    for values in ({key: text, **others}, {**others, key: text}):
        arguments = json.dumps(values, ensure_ascii=False)
        reader = CustomInput()
        early = "".join(reader.add(arguments[start : start + size]) for start in range(0, len(arguments), size))
        assert early + reader.finish() == (text if key == "input" else arguments)
        assert early == (text if next(iter(values)) == "input" else "")


def test_chat_takes_custom_tools(server, says):
    prompts = says(xml_call("patch", input=PATCH))
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    body = {"model": "tiny", "messages": user(), "tools": [{"type": "custom", "custom": custom}]}
    message = server.client.chat.completions.create(**body).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    body["messages"] += [message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "patched"}]
    chunks = events_in(server.http.post(Chat.route, json=body | {"stream": True}).text)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(delta["custom"]["input"] for delta in deltas) == PATCH
    assert GRAMMAR["definition"] in prompts[0] and PATCH in prompts[1]


def test_chat_takes_what_benchmarks_and_other_servers_clients_send(server, says, prompt_of):
    refused = [*user(), {"role": "assistant", "refusal": "I will not."}, *user("Please.")]
    assert "I will not." in prompt_of(Chat, messages=refused)
    begun = [*user(), {"role": "assistant", "content": "It is"}]
    assert prompt_of(Chat, messages=begun, continue_final_message=True, add_generation_prompt=False).endswith("It is")
    says("Yes")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events_in(server.http.post(Chat.route, json=Chat.body(stream=True, stream_options=options)).text)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-2], counts[-1]) == (0, 4, 4)


def test_tokenize_gives_the_ids_of_text_or_of_messages(server, model, prompt_of):
    def tokenized(**body):
        return server.http.post("/tokenize", json=body).json()

    expected = {"count": 3, "max_model_len": CONTEXT, "tokens": [256, 195, 169]}
    assert tokenized(prompt="<s>é", return_token_strs=True) == expected | {
        "token_strs": ["<s>", "bytes:\\xc3", "bytes:\\xa9"]
    }
    assert tokenized(content="ab")["tokens"] == [97, 98] and tokenized(prompt="")["tokens"] == []
    assert tokenized(prompt="a" * 5000)["count"] == 5000
    chat = {"messages": user(), "tools": TOOLS, "reasoning_effort": "none"}
    assert model.tokenizer.decode(tokenized(**chat)["tokens"]) == prompt_of(Chat, **chat)
    assert "either" in tokenized(prompt="a", messages=user())["error"]["message"]


# Behind replicas


@agents_apis
def test_a_later_turn_is_routed_as_the_continuation_of_an_earlier_one(api):
    def key(number, messages):
        system = [{"type": "text", "text": text} for text in (HEADER.format(number), "Be brief.")]
        body = {"system": system, "messages": messages} if api is Messages else {"input": messages}
        return PromptKey(as_completion(api.route, body)).data

    first = key(1, user([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]))
    assert key(2, [*user("Hi"), {"role": "assistant", "content": "Yes"}, *user("Why?")]).startswith(first)
    assert not key(1, user("Bye")).startswith(first)


def test_the_front_needs_no_torch():
    code = "import sys, specloom.serve.replicas.front; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(("api", "last"), [(Messages, "error"), (Responses, "response.failed")])
def test_the_front_relays_each_api_and_ends_the_stream_of_a_dead_replica_in_its_way(model, says, go, api, last):
    async def run():
        async def dying(route, body):
            async for part in Replica(replica).answer(route, body):
                yield part
                if part and part.more and b"Begun" in (body or b""):
                    raise OSError

        settings = ServerSettings("tiny")
        replica = create_app(model, settings)
        front = front_app([SimpleNamespace(answer=dying)], settings)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(front), base_url="http://front")
        async with replica.router.lifespan_context(replica), front.router.lifespan_context(front), client:
            says("Yes")
            whole = await client.post(api.route, json=api.body())
            counted = await client.post("/tokenize", json={"prompt": "abc"})
            says([lambda: go.wait(PATIENCE)])
            return whole, counted, await client.post(api.route, json=api.body("Begun", stream=True))

    whole, counted, broken = asyncio.run(run())
    assert '"text":"Yes"' in whole.text and counted.json()["count"] == 3
    events = events_in(broken.text)
    assert events[-1]["type"] == last and "has died" in str(events[-1])
    if api is Responses:
        assert [checked_responses_event(event).sequence_number for event in events] == list(range(len(events)))
        assert events[-1]["response"]["id"] == events[0]["response"]["id"]
