"""The official client against `specloom serve`, in a process of its own."""

import itertools
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import specloom
from specloom.kernels.batch import PAGE_SIZE
from support import chatting, tiny
from support.chatting import tool, user
from support.serving import OLD_ROUTE, PATIENCE, in_process, in_thread, until

NAME = "team/tiny"
TOOLS = [tool("note", text={"type": "string"}, flag={"type": "string"}, count={"type": "integer"}), tool("wait")]
XML_CALLS = (
    "<tool_call>\n<function=note>\n<parameter=text>\n4\n</parameter>\n<parameter=flag>\ntrue\n</parameter>\n"
    "<parameter=count>\n4\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>"
)
CALLED = [("note", {"text": "4", "flag": "true", "count": 4}), ("wait", {})]

pytestmark = OLD_ROUTE
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def model(folder):
    return specloom.load(folder, device="cpu")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ["--served-name", NAME, "--tool-format", "xml"]  # the spec's form is the other one
    with in_process(folder, tmp_path_factory.mktemp("scripts"), "sesame", *flags) as address:
        yield address


@pytest.fixture(scope="module")
def saying(server, model):
    """saying(*parts) is a seed whose answer is those parts. A path among them holds the answer until it exists."""
    seeds = itertools.count(10**6)

    def script(*parts):
        encoded = (model.tokenizer.encode(part) if isinstance(part, str) else [part.name] for part in parts)
        tiny.write_json(server.log.with_name(f"{(seed := next(seeds))}.json"), [*itertools.chain(*encoded), tiny.END])
        return seed

    return script


def chat(server, stream=False, messages=None, **options):
    """The client's own types check what is sent, and its own helper joins a stream."""
    api, options = server.client.chat.completions, {"model": NAME, "messages": messages or user(), **options}
    if not stream:
        return ChatCompletion.model_validate_json(api.with_raw_response.create(**options).text, strict=True)
    state = ChatCompletionStreamState()
    for chunk in api.create(stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
    return state.current_completion_snapshot


def complete(server, stream=False, **options):
    """The choices as dicts, and the usage."""
    api = server.client.completions
    if not stream:
        done = api.create(model=NAME, **options)
        return [choice.to_dict() for choice in done.choices], done.usage
    *chunks, last = api.create(model=NAME, stream=True, stream_options={"include_usage": True}, **options)
    choices = {}
    for (new,) in (chunk.to_dict()["choices"] for chunk in chunks):
        if (old := choices.setdefault(new["index"], new)) is not new:
            assert old["finish_reason"] is None
            old.update(text=old["text"] + new["text"], finish_reason=new["finish_reason"])
            for name, values in (new["logprobs"] or {}).items():
                old["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)], last.usage


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_the_model_is_listed_under_its_served_name_to_those_with_the_key(server):
    (card,) = server.client.models.list().data
    assert (card.id, card.object, card.max_model_len) == (NAME, "model", 4096)
    assert server.client.models.retrieve(NAME) == card
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


@streamed_or_not
@pytest.mark.parametrize(
    ("standard", "extra"),
    [
        ({}, {}),
        ({"temperature": 1.5, "seed": -3, "top_p": 0.9}, {"top_k": 50, "min_p": 0.05}),
        ({"presence_penalty": -2, "frequency_penalty": 0.3}, {"repetition_penalty": 1.3, "ignore_eos": True}),
        ({}, {"chat_template_kwargs": {"note": "well, "}}),
    ],
)
def test_chat_gives_what_generate_does(server, model, stream, standard, extra):
    expected = model.generate(user(), 20, **standard, **extra)
    done = chat(server, stream, max_completion_tokens=20, extra_body=extra, **standard)
    (choice,), prompt = (
        done.choices,
        len(
            model.tokenizer.apply_chat_template(
                user(), add_generation_prompt=True, **extra.get("chat_template_kwargs", {})
            )["input_ids"]
        ),
    )
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (done.model, choice.finish_reason, choice.message.tool_calls) == (NAME, expected.finish_reason, None)
    new = len(expected.token_ids)
    assert (done.usage.prompt_tokens, done.usage.completion_tokens, done.usage.total_tokens) == (
        prompt,
        new,
        prompt + new,
    )


def test_a_stream_has_the_events_that_openai_sends(server, saying):
    body = {"messages": user(), "seed": saying("Yes"), "stream": True}
    for usage in (False, True):
        response = server.http.post("/v1/chat/completions", json=body | {"stream_options": {"include_usage": usage}})
        *events, done, nothing = response.text.split("\n\n")
        chunks = [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]
        assert (done, nothing) == ("data: [DONE]", "")
        assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
        if usage:
            assert (last := chunks.pop())["choices"] == [] and last["usage"]["completion_tokens"] == 4
        assert {chunk.get("usage", "absent") for chunk in chunks} == {None if usage else "absent"}
        first, *middle, end = (chunk["choices"][0] for chunk in chunks)
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert "".join(choice["delta"]["content"] for choice in middle) == "Yes"
        assert end == {"index": 0, "delta": {}, "logprobs": None, "finish_reason": "stop"}


@streamed_or_not
def test_choices_differ_repeat_with_their_seed_and_share_their_prompt(server, model, stream):
    def texts():
        done = chat(server, stream, messages, n=3, seed=7, temperature=1, max_tokens=12)
        assert [choice.index for choice in done.choices] == [0, 1, 2]
        return [choice.message.content for choice in done.choices], done.usage

    messages, kept = user(f"{stream}" * 60), server.metric('cache_pages{state="cached"}')
    (first, cold), (second, warm) = texts(), texts()
    assert first == second and len(set(first)) == 3 and first[0] == model.generate(messages, 12, 1, seed=7).text
    assert cold.prompt_tokens < 320 and cold.prompt_tokens_details.cached_tokens < 16
    assert warm.prompt_tokens_details.cached_tokens == warm.prompt_tokens - 1
    assert 1 <= (server.metric('cache_pages{state="cached"}') - kept) * PAGE_SIZE / cold.prompt_tokens < 2


@streamed_or_not
@pytest.mark.parametrize("prompt", ["ab", [97, 98], ["ab", "xyz"], [[97, 98], [120, 121, 122]]], ids=str)
def test_completions_take_text_ids_and_lists_of_either(server, model, stream, prompt):
    prompts = [prompt] if prompt in ("ab", [97, 98]) else prompt
    expected = [done for done in model.generate_batch(prompts, 16) for _ in range(2)]
    choices, usage = complete(server, stream, prompt=prompt, n=2)
    assert choices == [
        {"index": index, "text": done.text, "logprobs": None, "finish_reason": done.finish_reason}
        for index, done in enumerate(expected)
    ]
    assert usage.prompt_tokens == sum(map(len, prompts))
    assert usage.completion_tokens == sum(len(done.token_ids) for done in expected)
    Completion.model_validate(server.http.post("/v1/completions", json={"prompt": prompt}).json(), strict=True)


@streamed_or_not
def test_chat_logprobs_have_the_bytes_of_each_token(server, model, stream, saying):
    expected = model.generate(user(), 6, logprobs=3).logprobs
    entries = chat(server, stream, max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx([entry.logprob for entry in expected], abs=1e-4)
    for ours, theirs in zip(entries, expected, strict=True):
        assert [top.logprob for top in ours.top_logprobs] == pytest.approx(list(theirs.top.values()), abs=1e-4)
    entries = chat(server, stream, seed=saying("a é"), logprobs=True).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["a", " ", "bytes:\\xc3", "bytes:\\xa9", "<end>"]
    assert bytes(byte for entry in entries for byte in entry.bytes) == "a é<end>".encode()
    assert entries[0].top_logprobs == []


@streamed_or_not
def test_echo_scores_the_prompt_and_offsets_count_characters(server, model, stream, saying):
    prompt = "<s>é!"
    ids = model.tokenizer.encode(prompt + "€x")
    scores = tiny.logits(model, ids).log_softmax(1)
    expected = [float(scores[row, token]) for row, token in enumerate(ids[1:])]
    for given in (prompt, ids[:4]):
        options = {"prompt": given, "logprobs": 2, "seed": saying("€x")}
        ((choice,), _), ((plain,), _) = (
            complete(server, stream, echo=echo, max_tokens=4, **options) for echo in (True, False)
        )
        found = choice["logprobs"]
        assert (choice["text"], plain["text"]) == (prompt + "€x", "€x")
        assert found["text_offset"] == [0, 3, 3, 4, 5, 5, 5, 6] and plain["logprobs"]["text_offset"] == [5, 5, 5, 6]
        assert found["token_logprobs"] == [None, *(pytest.approx(score, abs=1e-4) for score in expected)]
        assert found["tokens"][::3] == ["<s>", "!", "bytes:\\xac"] and found["top_logprobs"][0] is None
        best = scores[2].topk(2).values.tolist()
        assert list(found["top_logprobs"][3].values()) == pytest.approx([*best, expected[2]], abs=1e-4)
        (read,), usage = complete(server, stream, echo=True, max_tokens=0, **options)
        assert (read["text"], read["finish_reason"], usage.completion_tokens) == (prompt, "length", 0)
        assert read["logprobs"]["token_logprobs"][1:] == pytest.approx(expected[:3], abs=1e-4)
    assert complete(server, stream, prompt=prompt, echo=True, max_tokens=0)[0][0]["text"] == prompt


@streamed_or_not
def test_no_part_of_a_stop_string_or_end_token_is_sent(server, saying, stream):
    for script, text in (("aENDb", "a"), ("aENb", "aENb"), ("a<end>b", "a")):
        (choice,) = chat(server, stream, seed=saying(script), stop="END").choices
        assert (choice.message.content, choice.finish_reason) == (text, "stop")
        (choice,), _ = complete(server, stream, prompt="x", seed=saying(script), stop=["zz", "END"])
        assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_concurrent_streams_keep_their_characters_whole(server, saying):
    texts = [f"{index}😀\u2028🧵" * 5 for index in range(6)]
    seeds = [saying(text) for text in texts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda seed: chat(server, True, seed=seed).choices[0].message.content, seeds)) == texts


@streamed_or_not
def test_thinking_is_returned_apart_in_chat_alone(server, saying, stream):
    seed = saying("<think>\nHmm.\n</think>\n\nYes.")
    message = chat(server, stream, seed=seed).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Yes.")
    assert complete(server, stream, prompt="a", seed=seed, max_tokens=50)[0][0]["text"].startswith("<think>\nHmm.")


@streamed_or_not
def test_calls_are_typed_by_their_schema_and_accepted_back(server, saying, stream):
    def prompt_of(messages):
        """As the number of its tokens that an earlier one did not share, and its length."""
        usage = chat(server, messages=messages, tools=TOOLS, max_tokens=1).usage
        return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    (choice,) = chat(server, stream, tools=TOOLS, seed=saying(XML_CALLS)).choices
    message = choice.message
    assert (calls_of(message), choice.finish_reason, message.content or None) == (CALLED, "tool_calls", None)
    assert len({call.id for call in message.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    calls = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in CALLED]
    _, length = prompt_of([*user(), {"role": "assistant", "content": "", "tool_calls": calls}, *results])
    assert prompt_of([*user(), message, *results]) == (1, length)
    message.tool_calls[0].function.arguments = "{"
    assert prompt_of([*user(), message, *results])[1] != length


@streamed_or_not
def test_without_a_flag_calls_have_the_form_that_the_spec_names(model, force, stream):
    text = "".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in CALLED)
    chatting.script(force, model.tokenizer, "Noted.\n" + text)
    with in_thread(model) as server:
        message = chat(server, stream, model="tiny", tools=TOOLS).choices[0].message
    assert (message.content, calls_of(message)) == ("Noted.", CALLED)


def test_parts_are_their_text_and_special_tokens_stay_text(server):
    def usage(system, content):
        messages = [{"role": "system", "content": system}, *user(content)]
        return chat(server, messages=messages, tools=TOOLS, max_tokens=1).usage

    plain = usage("Be brief.", "12345")
    parts = usage([{"type": "text", "text": "Be brief."}], [{"type": "text", "text": "12345"}])
    assert parts.prompt_tokens == plain.prompt_tokens == parts.prompt_tokens_details.cached_tokens + 1
    assert usage("Be brief.", "<end>").prompt_tokens == plain.prompt_tokens


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def test_a_schema_and_a_forced_call_bind_a_model_that_talks_nonsense(server):
    options = {"model": NAME, "messages": user(), "temperature": 1, "seed": 0, "max_tokens": 400}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    done = server.client.chat.completions.parse(response_format=Verdict, n=2, **options)
    assert [type(choice.message.parsed) for choice in done.choices] == [Verdict] * 2
    assert chat(server, response_format={"type": "json_object"}, **options).choices[0].message.content[0] == "{"
    tools = [tool("wait"), openai.pydantic_function_tool(Verdict)]
    forced = {"type": "function", "function": {"name": "Verdict"}}
    with server.client.chat.completions.stream(tools=tools, tool_choice=forced, **options) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Verdict)


def test_metrics_count_what_was_served(server, saying):
    expected = {
        'http_responses_total{route="/v1/completions",status="200"}': 1,
        'http_responses_total{route="other",status="404"}': 1,
        'requests_total{outcome="completed"}': 1,
        "prompt_tokens_total": 5,
        "generated_tokens_total": 4,
        "steps_total": 4,
        "time_to_first_token_seconds_count": 1,
        "time_per_token_seconds_count": 1,
        "request_seconds_count": 1,
    }
    before = {name: server.metric(name) for name in expected}
    complete(server, prompt="12345", seed=saying("abc"))
    server.http.get("/nothing")
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert (server.metric("up"), server.metric("queue_used"), server.metric("queue_limit")) == (1, 0, 1024)


def test_sigterm_lets_an_answer_finish(server, saying):
    """It ends the server, so it comes last."""

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    go = server.log.with_name("go")
    stream = server.client.completions.create(model=NAME, prompt="a", seed=saying("o", go, "ver"), stream=True)
    assert next(stream).choices[0].text == "o"
    server.process.send_signal(signal.SIGTERM)
    until(refuses)
    go.touch()
    assert "".join(chunk.choices[0].text for chunk in stream) == "ver"
    assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log.read_text()
