"""Chat formats through `generate`: a user's own, the default one, and the grammar of each that is shipped."""

import re

import jsonschema
import pytest

import specloom
from specloom import SpecloomError
from specloom.engine.chat.dialect.writing import write_calls
from specloom.registry.formats.files import formats
from support import chatting, tiny
from support.chatting import functions, script, tool, user
from support.serving import xml_call

OWN = """\
format_version: 1
thinking: [<ponder>, </ponder>]
calls:
  call: "<run {name}>{arguments}</run>"
arguments:
  kind: tagged
  argument: "<set {key}>{value}</set>"
"""
OWN_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}:"
    "{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<run {{ call.function.name }}>"
    "{% for key, value in call.function.arguments | items %}<set {{ key }}>{{ value }}</set>{% endfor %}"
    "</run>{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
WORD = {"type": "string", "maxLength": 2}
# Every value is bounded, so that a random model comes to the end.
ROW = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
BOUNDED = tool("f-1", ["word", "row"], word=WORD, size={"enum": [3, 40]}, row=ROW)
TOOLS = [tool("add", ["a"], a={"type": "integer"}, note={"type": "string"})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return specloom.load(chatting.saved(tmp_path_factory.mktemp("chat"), "llama"), device="cpu")


@pytest.fixture
def templated(model, monkeypatch):
    def install(template, markers=()):
        monkeypatch.setattr(model, "tokenizer", chatting.tokenizer(markers, template=template))
        return model

    return install


@pytest.mark.parametrize("way", ["register", "variable"])
def test_a_users_format_is_chosen_by_the_template(templated, force, tmp_path, monkeypatch, cli, way):
    path = tmp_path / "mine.yaml"
    path.write_text("\N{BYTE ORDER MARK}" + OWN, newline="\r\n")
    assert "named mine" in cli("check", path).out
    if way == "register":
        specloom.register(path)
    else:
        monkeypatch.setenv("SPECLOOM_SPECS", str(tmp_path))
    model = templated(OWN_TEMPLATE)
    script(force, model.tokenizer, "<ponder>Hm.</ponder>So.<run add><set a>4</set><set note> 4\n</set></run>")
    done = model.generate(user(), tools=TOOLS)
    assert (done.reasoning, done.text, functions(done.tool_calls)) == (
        "Hm.",
        "So.",
        [("add", {"a": 4, "note": " 4\n"})],
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{name}", "{nmae}", r":4: .*no slot \{nmae\}.*name"),
        ("{arguments}", "", r":4: .*\{arguments\}"),
        ("kind: tagged", "kind: taged", ":6: .*tagged"),
        ("kind: tagged", "kind: nested", ':[567]: .*"argument" needs the kind "tagged"'),
        ("</set>", "", ":7: .*after {value}"),
        ("thinking", "thinkng", ":2: .*thinking"),
        (", </ponder>", "", ":2: "),
        ("  call:", "\tcall:", ":4"),
        ("version: 1", "version: 2", ":1: "),
        ("calls:", "extends: jsn\ncalls:", ":3: .*json"),
    ],
)
def test_a_bad_format_is_reported_with_its_line(tmp_path, refused, old, new, words):
    path = tmp_path / "mine.yaml"
    path.write_text(OWN.replace(old, new))
    with pytest.raises(SpecloomError, match=f"mine.yaml{words}"):
        specloom.register(path)
    assert re.search(f"mine.yaml{words}", refused("check", path))


def test_a_template_with_no_tools_runs_a_tool_loop(templated, force):
    model = templated(tiny.TEMPLATE)
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 4}}\n</tool_call>'
    script(force, model.tokenizer, written)
    done = model.generate(user(), tools=TOOLS)
    assert functions(done.tool_calls) == [("add", {"a": 4})]
    reply = {"role": "assistant", "content": done.text, "tool_calls": done.tool_calls}
    messages = [*user(), reply, {"role": "tool", "content": "5"}]
    scored = model.generate(messages, 0, tools=TOOLS, prompt_logprobs=0).prompt_logprobs
    prompt = model.tokenizer.decode([entry.token_id for entry in scored[1:]])
    assert prompt.endswith(
        f"user:Tools:\n- add(a: integer, optional note: string)\n\nHi<end><s>assistant:{written}<end>"
        "<s>user:The tool returned: 5\nUse this to answer my question.<end><s>assistant:"
    )


@pytest.mark.parametrize("name", formats().all)
def test_every_grammar_makes_a_random_model_write_a_call_that_is_read(templated, prefer, name):
    model = templated(tiny.TEMPLATE)
    if (form := formats().named(name)).interleaved:  # or it might think for ever
        prefer(model.tokenizer.encode("".join(form.thinking)))
    done = model.generate(user(), 600, 1, seed=1, tools=[BOUNDED], tool_choice=BOUNDED, tool_format=name)
    ((called, arguments),) = functions(done.tool_calls)
    assert (called, done.text, done.finish_reason) == ("f-1", "", "tool_calls")
    jsonschema.validate(arguments, BOUNDED["function"]["parameters"])


@pytest.mark.parametrize("name", ["json", "xml", "gemma4", "lfm", "minimax_m3"])
def test_a_strict_tool_is_held_to_its_schema_beside_a_free_one(templated, prefer, name):
    model = templated(tiny.TEMPLATE)
    strict = {"type": "function", "function": BOUNDED["function"] | {"strict": True}}

    def answer(called, **arguments):
        written = write_calls(formats().named(name), [{"name": called, "arguments": arguments}])
        if name == "gemma4":
            written = re.sub(r'"(\w+)": ', r"\1:", written).replace('"', '<|"|>')
        prefer(model.tokenizer.encode(f"So.{written}<end>"))
        done = model.generate(user(), 400, tools=[strict, *TOOLS], tool_format=name, parallel_tool_calls=False)
        assert done.text == "So."
        return functions(done.tool_calls)

    assert answer("add", note="7") == [("add", {"note": "7"})]  # without the argument that it requires
    ((_, arguments),) = answer("f-1", unknown=1)
    jsonschema.validate(arguments, BOUNDED["function"]["parameters"] | {"additionalProperties": False})


def test_a_call_ends_thinking_that_was_never_closed(model, force):
    script(force, model.tokenizer, f"<think>\nHm.\n{xml_call('add', a=4)}")
    done = model.generate(user(), tools=TOOLS)
    assert (done.reasoning, functions(done.tool_calls)) == ("Hm.", [("add", {"a": 4})])


def test_the_template_overrules_the_spec_and_the_option_overrules_both(tmp_path, force):
    source = (chatting.trl_templates() / "qwen3_coder.jinja").read_text()
    model = specloom.load(chatting.saved(tmp_path, "qwen3", template=source), device="cpu")
    script(force, model.tokenizer, written := xml_call("add", a=4))
    assert functions(model.generate(user(), tools=TOOLS).tool_calls) == [("add", {"a": 4})]
    assert model.generate(user(), tools=TOOLS, tool_format="json").text == written
    with pytest.raises(SpecloomError, match=r'no chat format is named "jsn".*json'):
        model.generate(user(), tools=TOOLS, tool_format="jsn")


@pytest.mark.parametrize("pattern", [r"\d{3}-[a-c]{2}", "(yes|no)/é", r'^"[^"]{2}"\n$'])
def test_an_answer_fits_its_regex(model, pattern):
    for done in model.generate_batch(["a", user()], 50, 1, seed=0, regex=pattern, reasoning_effort="none"):
        assert re.fullmatch(pattern, done.text) and done.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"regex": "(a"}, "regex"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a", "json_schema": {}}, "regex"),
        ({"reasoning_effort": "hihg"}, "high"),
    ],
)
def test_a_bad_regex_or_effort_is_refused(model, options, words):
    with pytest.raises(SpecloomError, match=words):
        model.generate(user(), 1, **options)
