"""An answer parted into thinking, text and calls, wherever its stream is cut."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.dialect.writing import write_calls
from specloom.engine.chat.tools import Tools
from specloom.registry.formats.files import formats
from support.chatting import functions

FORMATS = formats().all
THINKING = ("<think>", "</think>")
PARAMETERS = {
    "f": {
        "properties": {
            "s": {"type": "string"},
            "i": {"type": "integer"},
            "n": {"type": "number"},
            "b": {"type": "boolean"},
            "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "either": {"type": ["string", "null"]},
            "point": {"$ref": "#/$defs/point"},
            "wrapped": {"allOf": [{"$ref": "#/properties/i"}]},
            "list": {"type": "array"},
            "choice": {"enum": ["1", 2]},
            "loop": {"$ref": "#/properties/loop"},
            "any": {},
        },
        "$defs": {"point": {"type": "object"}},
    },
    "g": {},
}


def parted(chunks, form, opened=False, several=True):
    answer = AnswerParser(FORMATS[form or "json"], opened, form and Tools(PARAMETERS, False, several))
    parts = [*(answer.add(chunk, False) for chunk in chunks), answer.add("", True)]
    calls = functions(call for part in parts for call in part.calls)
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def everywhere(text, form=None, **options):
    """As JSON, in which 1, 1.0 and true differ."""
    cuts = [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]
    (result,) = {json.dumps(parted(chunks, form, **options)) for chunks in cuts}
    return result


def xml(name="f", **arguments):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def as_json(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("answer", "opened", "reasoning", "text"),
    [
        ("<think>\na\n\nb\n</think>\n\n  c\n", False, "a\n\nb", "  c\n"),
        ("a </thin\n</think>\n\nb", True, "a </thin", "b"),
        ("\n<think>\na</think>b", True, "a", "b"),
        ("<think>\n\n</think>\n\nb", False, "", "b"),
        ("<think>a</thi", False, "a</thi", ""),
        (" <thin", False, "", " <thin"),
        ("Use <think>a</think>.", False, "", "Use <think>a</think>."),
        ("<think>a</think>b</think>c", False, "a", "b</think>c"),
    ],
)
def test_thinking(answer, opened, reasoning, text):
    assert everywhere(answer, opened=opened) == json.dumps((reasoning, text, []))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "4", "4"),
        ("i", "4", 4),
        ("s", "true", "true"),
        ("s", "null", "null"),
        ("s", '"quoted"', '"quoted"'),
        ("s", "\n  indented\n", "\n  indented\n"),
        ("s", "", ""),
        ("s", "a </parameter> b", "a </parameter> b"),
        ("s", "</function>\n</tool_call>", "</function>\n</tool_call>"),
        ("i", "4.0", 4),
        ("i", "four", "four"),
        ("i", "true", "true"),
        ("n", "-1.5e3", -1500.0),
        ("n", "NaN", "NaN"),
        ("n", "1e999", "1e999"),
        ("b", "True", True),
        ("b", "false", False),
        ("maybe", "None", None),
        ("maybe", "7", 7),
        ("either", "null", None),
        ("either", "7", "7"),
        ("point", '{"x": [1, "2"]}', {"x": [1, "2"]}),
        ("point", "{'x': True}", {"x": True}),
        ("wrapped", "3", 3),
        ("list", "[1, null]", [1, None]),
        ("choice", "1", "1"),
        ("choice", "2", 2),
        ("loop", "1", "1"),
        ("any", "[1]", [1]),
        ("unlisted", "4", "4"),
    ],
)
def test_xml_arguments_are_typed_by_the_schema(key, written, value):
    assert everywhere(xml(**{key: written}), "xml") == json.dumps(("", "", [("f", {key: value})]))


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f", "arguments": {"s": 4, "i": "4", "unlisted": 4}}', {"s": "4", "i": 4, "unlisted": 4}),
        ('{"name": "f", "arguments": {"s": "a\\" </tool_call>"}}', {"s": 'a" </tool_call>'}),
        ('{"arguments": "{\\"b\\": true}", "name": "f"}', {"b": True}),
        ("{'name': 'f', 'arguments': {'b': True}}", {"b": True}),
        ('{"name": "f"}', {}),
    ],
)
def test_json_calls(body, arguments):
    assert everywhere(f"<tool_call>{body}</tool_call>", "json") == json.dumps(("", "", [("f", arguments)]))


@pytest.mark.parametrize(("form", "call"), [("json", as_json), ("xml", xml)])
def test_calls_among_thinking_and_text(form, call):
    answer = f"<think>{call('g')}</think>\n\nOne < two.\n\n{call(i=1)}\n{call('g')}\n"
    assert everywhere(answer, form) == json.dumps((call("g"), "One < two.", [("f", {"i": 1}), ("g", {})]))
    assert everywhere(answer, form, several=False) == json.dumps((call("g"), "One < two.", [("f", {"i": 1})]))


@pytest.mark.parametrize(
    ("form", "bad"),
    [
        ("json", '<tool_call>{"name": "f", "arguments": {"s": "a}}</tool_call>'),
        ("json", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("json", '<tool_call>{"name": "f", "s": "a"}</tool_call>'),
        ("json", '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>'),
        ("json", as_json("unknown")),
        ("json", as_json(i=1)[:-3]),
        ("json", "Write <tool_call> or <tool_c"),
        ("json", '<tool_call>{"name": "f", "arguments": {"s": "a", "s": "b"}}</tool_call>'),
        ("xml", xml("unknown")),
        ("xml", xml(i=1)[:-3]),
        ("xml", xml(s="a", i=1).replace("</parameter>\n", "", 1)),
        ("xml", "<tool_call><function=f>stray</function></tool_call>"),
    ],
)
def test_a_malformed_call_is_text_and_spoils_no_other(form, bad):
    assert everywhere(f"a\n{bad} ", form) == json.dumps(("", f"a\n{bad} ", []))
    good = (as_json if form == "json" else xml)("g")
    assert everywhere(f"{bad}\n{good}", form) == json.dumps(("", bad, [("g", {})]))


FRAGMENTS = [*THINKING, "<tool_call>", "</tool_call>", "<parameter=s>", "<", "\n", " ", '"', "a", as_json(), xml()]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(["json", "xml"]), st.booleans())
def test_any_answer_is_parted_alike_whole_or_a_character_at_a_time(fragments, form, opened):
    text = "".join(fragments)
    assert parted([text], form, opened) == parted(list(text), form, opened)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_call_is_never_lost_in_any_format(name):
    form = FORMATS[name]
    written = write_calls(form, [{"name": "f", "arguments": {"s": "zebra", "point": {"x": [1]}}}])
    assert parted([written], name)[2] == [("f", {"s": "zebra", "point": {"x": [1]}})]
    pieces = re.findall(r"\w+|.", written, re.S)
    chance = random.Random(0)
    for _ in range(12):
        start = chance.randrange(len(pieces))
        end = max(0, start + chance.choice([-9, -2, 1, 1, 4]))  # pieces are repeated, or left out
        text = "".join(pieces[:start] + pieces[end:])
        result = parted([text], name)
        assert result == parted(list(text), name)
        assert "zebra" in json.dumps(result) or "zebra" not in text
