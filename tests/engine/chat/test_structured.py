"""Thinking, tools and JSON schemas, through `generate`."""

import json
import socket

import jsonschema
import llguidance.hf
import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.chat.constraint import Constraint
from specloom.engine.jobs import Completion
from specloom.engine.model import engine_of
from support import chatting, tiny
from support.chatting import functions, script, tool, user

# Every value is bounded, so that a random model comes to the end.
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "size": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/flags"},
        "unit": {"enum": ["7", 'a"b', 8]},
    },
    "required": ["word", "code", "size", "at"],
    "additionalProperties": False,
    "$defs": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "g"}}]
CALLS = {
    "json": '<tool_call>\n{"name": "f", "arguments": {"word": "4", "size": 4}}\n</tool_call>',
    "xml": "<tool_call>\n<function=f>\n<parameter=word>\n4\n</parameter>\n<parameter=size>\n4\n</parameter>\n"
    "</function>\n</tool_call>",
}
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}
TOKENIZERS = {"added": {}, "special": {"special": True}, "spelled": {"markers": []}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return specloom.load(chatting.saved(tmp_path_factory.mktemp("chat")), device="cpu")


@pytest.fixture(params=TOKENIZERS)
def any_markers(model, request, monkeypatch):
    monkeypatch.setattr(model, "tokenizer", chatting.tokenizer(**TOKENIZERS[request.param]))
    return model


@pytest.mark.parametrize("form", CALLS)
def test_a_call_is_returned_apart_and_accepted_back(any_markers, force, form):
    model = any_markers
    script(force, model.tokenizer, f"<think>\nHm.\n</think>\n\nWait<other>.\n{CALLS[form]}")
    options = {"tools": TOOLS, "tool_format": form}
    done, streamed = model.generate(user(), **options), Completion.of(list(model.stream(user(), **options)))
    for answer in (done, streamed):
        assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", "Wait.", "tool_calls")
        assert functions(answer.tool_calls) == [("f", {"word": "4", "size": 4})]
    assert done.tool_calls[0]["id"] != streamed.tool_calls[0]["id"]
    reply = {"role": "assistant", "content": done.text, "tool_calls": done.tool_calls}
    assert model.generate([*user(), reply, {"role": "tool", "content": "5"}], **options).cached_tokens > 0


@pytest.mark.parametrize(("model_type", "form"), [("qwen3", "json"), ("qwen3_5_text", "xml"), ("llama", "xml")])
def test_the_form_comes_from_the_spec_or_else_the_template(tmp_path, force, model_type, form):
    model = specloom.load(chatting.saved(tmp_path, model_type), device="cpu")
    script(force, model.tokenizer, f"<think>a</think>{CALLS[form]}")
    done = model.generate(user(), tools=TOOLS)
    assert (done.reasoning, done.text, len(done.tool_calls)) == ("a", "", 1)


def test_what_is_not_parsed(model, force):
    script(force, model.tokenizer, answer := f"<think>a</think>{CALLS['json']}")
    for prompt in ("text", [1, 2]):
        done = model.generate(prompt)
        assert (done.text, done.reasoning, done.tool_calls, done.finish_reason) == (answer, None, [], "stop")
    assert model.generate(user(), **DIRECT).text == answer
    assert model.generate(user()).text == model.generate(user(), tools=TOOLS, tool_choice="none").text == CALLS["json"]


def test_thinking_that_the_prompt_opens(model, force):
    script(force, model.tokenizer, "a\n</think>\n\nb")
    done = model.generate(user(), chat_template_kwargs={"enable_thinking": True})
    assert (done.reasoning, done.text) == ("a", "b")
    assert model.generate(user("<think>")).reasoning is None


def test_the_ways_in_which_calls_end(model, force):
    script(force, model.tokenizer, f"{CALLS['json']}\n{CALLS['json']}")
    length = len(model.tokenizer.encode(CALLS["json"]))
    one, cut = (
        model.generate(user(), tools=TOOLS, parallel_tool_calls=False),
        model.generate(user(), length + 4, tools=TOOLS),
    )
    assert (len(one.tool_calls), len(one.token_ids), one.finish_reason) == (1, length, "tool_calls")
    assert (len(cut.tool_calls), cut.text, cut.finish_reason) == (1, "\n<tool_call>\n{", "length")


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.5}, {"temperature": 1, "top_k": 200, "top_p": 0.9, "repetition_penalty": 1.5}],
    ids=str,
)
def test_answers_fit_the_schema(model, options):
    for done in model.generate_batch(["a", [1, 2], user()], 200, seed=1, json_schema=SCHEMA, **DIRECT, **options):
        assert done.finish_reason == "stop"
        jsonschema.validate(json.loads(done.text), SCHEMA)


@pytest.mark.parametrize("form", CALLS)
def test_forced_calls_fit_their_schemas(any_markers, form):
    options = {"tools": TOOLS, "tool_format": form, **DIRECT}
    for done in any_markers.generate_batch(map(user, "abc"), 400, 1, seed=2, tool_choice=TOOLS[0], **options):
        ((name, arguments),) = functions(done.tool_calls)
        assert (name, done.text, done.finish_reason) == ("f", "", "tool_calls")
        jsonschema.validate(arguments, SCHEMA)
    done = any_markers.generate(user(), 400, tool_choice="required", **(options | {"tools": TOOLS[1:]}))
    assert functions(done.tool_calls)[0] == ("g", {})


@pytest.mark.parametrize("form", CALLS)
def test_a_grammar_lets_a_model_write_calls_as_it_was_taught(any_markers, prefer, form):
    tools = [tool("f", ["size"], word={"type": "string"}, other={}, size={"type": "integer"})]
    tokens = any_markers.tokenizer.encode(f"<think>\na\n</think>\n\n{CALLS[form]}\n{CALLS[form]}<end>")
    prefer(tokens)
    done = any_markers.generate(user(), 400, tools=tools, tool_choice="required", tool_format=form)
    assert (done.token_ids, len(done.tool_calls)) == (tokens, 2)


@pytest.mark.parametrize("opened", [False, True])
def test_the_schema_holds_after_free_thinking(any_markers, prefer, opened):
    start = any_markers.tokenizer.encode("<think>" * (not opened) + "No { JSON <")
    for closing in (any_markers.tokenizer.encode("</think>"), b"</think>"):
        prefer([*start, *closing, *b"\n\nProse"])
        variables = {"enable_thinking": True} if opened else {}
        done = any_markers.generate(user(), 300, json_schema=SCHEMA, chat_template_kwargs=variables)
        assert done.reasoning == "No { JSON <"
        jsonschema.validate(json.loads(done.text), SCHEMA)


def test_with_tools_and_a_schema_the_answer_is_either(model, prefer):
    options = {"tools": [tool("f", word={}, size={})], "json_schema": {"type": "string"}}
    prefer(model.tokenizer.encode(CALLS["json"] + "<end>"))
    assert len(model.generate(user(), **options).tool_calls) == 1
    prefer(text := b"\"<tool_call>{'name': 'f'}</tool_call>\"")
    assert model.generate(user(), **options).text == text.decode()


def test_an_end_token_cannot_cut_the_json_short(llama_folder, prefer):
    tiny.edit_json(llama_folder / "config.json", eos_token_id=ord("."))
    prefer(b'"a.')
    done = specloom.load(llama_folder).generate("a", json_schema={"type": "string", "maxLength": 3})
    assert json.loads(done.text).startswith("a")


def test_speculation_and_preemption_change_nothing_and_logprobs_are_the_models_own(model, monkeypatch):
    schema = {"type": "array", "items": {"enum": ["abcabc", "abcabd"]}, "minItems": 6, "maxItems": 6}
    prompts, options = [tiny.tokens(20, seed) for seed in range(4)], {"seed": 3, "json_schema": schema}
    expected = model.generate_batch(prompts, 100, 1, logprobs=0, **options)
    guessing, cramped = specloom.load(model, speculate=3), tiny.cramped(model, 200_000)
    scheduler = engine_of(cramped).stepper.scheduler
    preempt = scheduler.preempt
    preempted = []
    monkeypatch.setattr(scheduler, "preempt", lambda each: preempted.append(preempt(each)))
    for other in (guessing, cramped):
        assert [done.text for done in other.generate_batch(prompts, 100, 1, **options)] == [e.text for e in expected]
    assert preempted and 0 < engine_of(guessing).stepper.counts.accepted < engine_of(guessing).stepper.counts.guessed
    ids = expected[0].token_ids
    scores = tiny.logits(model, prompts[0] + ids)[19:-1].log_softmax(1)[torch.arange(len(ids)), ids]
    assert [entry.logprob for entry in expected[0].logprobs] == pytest.approx(scores.tolist(), abs=2e-4)


def test_a_grammar_that_fails_ends_only_its_own_request(model, monkeypatch):
    expected, add = model.generate("a", 9), Constraint.add
    monkeypatch.setattr(Constraint, "add", lambda self, _: add(self, ord("x")))
    good = model.stream("a", 9)
    first = next(good)
    with pytest.raises(SpecloomError, match="could not be enforced"):
        model.generate("b", json_schema=SCHEMA)
    assert Completion.of([first, *good]) == expected and engine_of(model).stepper.scheduler.idle


def test_the_grammars_tokenizer_is_built_once_and_only_when_needed(llama_folder, monkeypatch):
    built, build = [], llguidance.hf.from_tokenizer
    monkeypatch.setattr(llguidance.hf, "from_tokenizer", lambda *a, **k: built.append(1) or build(*a, **k))
    model = specloom.load(llama_folder)
    model.generate(user(), 1)
    assert not built
    assert [model.generate("a", json_schema={"const": n}).text for n in (True, "b")] == ["true", '"b"']
    assert len(built) == 1


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"allOf": [{"type": "integer"}, {"$ref": "#/$defs/0"}], "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "thing"}, "Invalid type: thing"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#"}, "no value fits"),
        ({"items": {"$ref": "http://127.0.0.1/schema.json"}}, "nothing is fetched"),
        ({"enum": ["a" * 2**17]}, "limit of 131,072"),
        ({"const": float("nan")}, "not JSON"),
        (json.loads('{"items":' * 70 + "{}" + "}" * 70), "limit of 64"),
        (chain(3000), "limit of 1,000"),
        ({"properties": {str(n): {} for n in range(257)}}, "limit of 256"),
        ({"allOf": [{"allOf": [{}] * 8}] * 8}, "allOf lists number 72"),
        ("object", "json_schema"),
    ],
    ids=range(13),
)
def test_bad_schemas_are_refused_at_the_call(model, monkeypatch, schema, words):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("something was fetched"))
    with pytest.raises(SpecloomError, match=words):
        model.stream("a", json_schema=schema)
