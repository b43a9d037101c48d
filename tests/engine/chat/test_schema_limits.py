"""Schemas with very large numbers are enforced, and the work that a schema can cause is bounded."""

import json
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from specloom import SpecloomError
from specloom.engine.chat import constraint
from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.constraint import Constraints
from specloom.engine.chat.grammar import Shape
from specloom.engine.chat.tools import Tools
from specloom.registry.formats.files import formats
from support import tiny
from support.chatting import tool, user

DOUBLE = sys.float_info.max
LARGE = st.builds(
    lambda sign, size, step: sign * size + step,
    st.sampled_from([1, -1]),
    st.sampled_from([2**53, 10**17, 10**18, 2**62, 2**63 - 2**14]),
    st.integers(-3, 3),
)
# llguidance intersects each alternative with each of the others.
SLOW = {"allOf": [{"patternProperties": {f"^a{n}_{part}": {} for n in range(128)}} for part in range(16)]}


@pytest.fixture(scope="module")
def constraints():
    return Constraints(tiny.tokenizer(), [tiny.END])


def compiled(constraints, schema):
    return constraints.make(Shape(schema))


def forced(constraints, parameters, form):
    plain = formats().named(form).model_copy(update={"thinking": None})
    return constraints.make(Shape(form=plain, tools=Tools({"f": parameters}, True, False)))


def accepts(made, text):
    matcher = made.copy()._matcher
    return matcher.consume_tokens(list(str(text).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("kind", "low", "high", "inside", "outside"),
    [
        ("integer", 1 - 2**53, 2**53 - 1, [1 - 2**53, 0, 2**53 - 1], [-(2**53), 2**53]),
        ("integer", -(2**63), 2**63 - 1, [1024 - 2**63, 0, 2**63 - 1], [-(2**63) - 1, 2**63]),
        ("integer", 0, 2**64 - 1, [0, 2**63 - 1], [-1, 2**64]),
        ("integer", -(10**400), 7, [-(10**18), 7], [8]),
        ("number", -DOUBLE, DOUBLE, [-1.5, 0, 10**18], [10**309]),
        ("number", 5e-324, 3.4028235e38, [0.001, 10**18], [0, -1, 10**39]),
        (["number", "null"], 0, DOUBLE, [0, 2.5, "null"], [-1]),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("place", ["root", "reference", "json", "xml"])
def test_the_bounds_of_machine_types_are_enforced(constraints, place, kind, low, high, inside, outside):
    number = {"type": kind, "minimum": low, "maximum": high}
    if place == "root":
        made, form = compiled(constraints, number), "%s"
    elif place == "reference":
        made, form = compiled(constraints, {"items": {"$ref": "#/$defs/default"}, "$defs": {"default": number}}), "[%s]"
    else:
        made = forced(constraints, tool("f", a=number)["function"]["parameters"], place)
        call = '{"name": "f", "arguments": {"a": %s}}'
        if place == "xml":
            call = "<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>"
        form = f"<tool_call>\n{call}\n</tool_call>"
    assert [value for value in inside + outside if accepts(made, form % value)] == inside


@example(2**63 - 4096, "number", 1, False)
@given(LARGE, st.sampled_from(["integer", "number"]), st.sampled_from([1, -1]), st.booleans())
def test_a_bound_that_a_double_would_round_only_moves_inwards(constraints, bound, kind, sign, exclusive):
    key = {1: ("maximum", "exclusiveMaximum"), -1: ("minimum", "exclusiveMinimum")}[sign][exclusive]
    made = compiled(constraints, {"type": kind, key: bound})
    assert not accepts(made, bound + sign * (not exclusive))
    assert accepts(made, bound - sign * 2500)


def test_lengths_that_mean_no_limit_and_numbers_in_data(constraints):
    schema = {"type": "array", "maxItems": 2**63 - 1, "items": {"type": "string", "maxLength": 2**64}}
    assert accepts(compiled(constraints, schema), '["a", "b"]')
    assert accepts(compiled(constraints, {"const": {"maximum": 2**60}}), json.dumps({"maximum": 2**60}))
    choices = compiled(constraints, {"enum": [1, 2**53 + 1]})
    assert accepts(choices, 1) and not accepts(choices, 2**53)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "integer", "minimum": 2**64}, "none fits. Widen"),
        ({"const": 2**53 + 1}, "Make it a string"),
        ({"enum": [2**64 + 1]}, "Make them strings"),
        ({"patternProperties": {f"^a{n}_": {"type": "integer"} for n in range(3000)}}, "limit of 128"),
        (SLOW, "processor time. Simplify"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("as_tool", [False, True])
def test_a_refused_schema_leaves_the_model_usable(llama, monkeypatch, schema, words, as_tool):
    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 0.05)
    names_alone = "{{ tools[0].function.name if tools }}{{ messages[0].content }}"  # which fit the context
    monkeypatch.setattr(llama.tokenizer, "chat_template", names_alone)
    forcing = {"tools": [tool("f", a=schema)], "tool_choice": "required", "tool_format": "json"}
    options = forcing if as_tool else {"json_schema": schema}
    with pytest.raises(SpecloomError, match=words):
        llama.generate(user(), 1, **options)
    assert llama.generate("a", json_schema={"const": 1}).text == "1"


def test_only_a_schema_that_may_be_slow_is_tried_first_and_only_once(constraints, monkeypatch):
    tried = []
    compile_in_subprocess = constraint.compile_in_subprocess
    monkeypatch.setattr(
        constraint, "compile_in_subprocess", lambda *given: tried.append(1) or compile_in_subprocess(*given)
    )
    compiled(constraints, {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}], "title": "A"}}})
    assert not tried
    for _ in range(2):
        made = compiled(constraints, {"patternProperties": {"^a": {"type": "integer"}}})
        assert accepts(made, '{"ab": 1}') and not accepts(made, '{"ab": "1"}')
    assert len(tried) == 1


def test_alternatives_that_multiply_are_refused_in_a_forced_call_and_left_untyped_in_a_free_one(constraints):
    parameters = {"properties": {str(n): {"type": "integer"} for n in range(250)}}
    parameters["anyOf"] = [{"properties": {"a": {"anyOf": [{"type": "string"}] * 3}}}] * 999
    with pytest.raises(SpecloomError, match=r"limit of 2,097,152 steps|limit of 1,048,576 bytes"):
        forced(constraints, parameters, "xml")
    values = "".join(f"<parameter={n}>1</parameter>" for n in range(250))
    parser = AnswerParser(formats().named("xml"), False, Tools({"f": parameters}))
    (call,) = parser.add(f"<tool_call><function=f>{values}</function></tool_call>", True).calls
    arguments = call["function"]["arguments"]
    assert (arguments["0"], arguments["249"]) == (1, "1")
