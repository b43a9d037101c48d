"""Chat formats against the templates that TRL and llama.cpp publish. docs/chat-formats.md gives the counts."""

import json
import os
import random
import re
from functools import cache

import pytest

from specloom.engine.chat.dialect.effort import LEVELS
from support import chatting, llama_cpp, tiny
from support.chatting import functions
from support.depth import DEEP
from support.round_trips import QUESTION, TOOLS, Template

EXAMPLES = 20 if DEEP else 3
FOLDERS = {"trl": chatting.trl_templates, "llama.cpp": lambda: llama_cpp.source() / "models" / "templates"}
# How many write calls, and those of them that do not round-trip.
EXPECTED = {
    "trl": (147 if DEEP else 80, []),
    "llama.cpp": (
        69,
        [
            "GigaChat3-10B-A1.8B",
            "MiniMax-M3",
            "fireworks-ai-llama-3-firefunction-v2",
            "meetkai-functionary-medium-v3.2",
        ],
    ),
}
NOT_FOR_CHAT = re.compile(r"-tts$|-ASR$|translategemma|firefunction")
# One of each form of call, and then more templates that refuse or drop much.
VARIED = [
    *("deepseekv3_v4", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "glm5_3", "gptoss", "inkling", "lfm2_2_5"),
    *("llama3_1", "mistral_large_4", "muse_glimmer", "olmo3_instruct", "qwen3", "qwen3_8"),
    *("IFM-K2-Horizon", "Kimi-K2-Thinking", "Kimi-K3", "MiniMax-M2"),
    *("MiniMax-M3", "Mistral-Small-3.2-24B-Instruct-2506", "llama-cpp-deepseek-r1", "upstage-Solar-Open-100B"),
]
STRICT = ["CohereForAI-c4ai-command-r-plus-tool_use", "deepseekv3_v3", "gemma", "gemma3", "mistral", "phi3", "smollm2"]


@cache
def loaded(path):
    return Template(path.read_text())


def named(name):
    paths = (folder() / f"{name}.jinja" for folder in FOLDERS.values())
    return loaded(next(filter(os.path.exists, paths)))


def some(names):
    """Every template for chat in a deep run."""
    if DEEP:
        names = [path.stem for folder in FOLDERS.values() for path in sorted(folder().glob("*.jinja"))]
    return pytest.mark.parametrize("name", [name for name in names if not NOT_FOR_CHAT.search(name)])


def call(identifier, name, arguments):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(identifier, content):
    return {"role": "tool", "tool_call_id": identifier, "content": content}


@pytest.mark.parametrize("package", FOLDERS)
def test_thoughts_and_calls_are_read_back_as_the_templates_write_them(package):
    paths = sorted(FOLDERS[package]().glob("*.jinja"))
    templates = {path.stem: loaded(path) for path in paths if DEEP or "_training" not in path.stem}
    faults = {}
    for name, template in templates.items():
        if template.writes_calls and (fault := template.fault(EXAMPLES)):
            faults[name] = fault
    count = sum(template.writes_calls for template in templates.values())
    assert (count, list(faults)) == EXPECTED[package], "\n\n".join(f"{key}: {text}" for key, text in faults.items())


def test_nested_elements_round_trip_where_a_schema_types_them():
    assert named("MiniMax-M3").fault(4 * EXAMPLES, without=["options"]) is None


@some(VARIED + STRICT)
def test_what_an_agent_replays_reaches_the_model_in_order(name):
    calls = [call("toolu_01/A", "edit", '{"path": "w-whole"}'), call("toolu_02", "edit-file", '{"path": "w-cut')]
    messages = [
        {"role": "system", "content": "w-system"},
        {"role": "developer", "content": "w-developer"},
        {"role": "user", "content": "w-question"},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hmm.", "tool_calls": calls},
        result("toolu_01/A", "w-first"),
        result("toolu_02", "w-second"),
        {"role": "system", "content": "w-reminder"},
        {"role": "assistant", "content": None, "tool_calls": [call("1", "withdrawn", r'{"path": "w-third\ud83d"}')]},
        result("1", "w-refusal"),
        {"role": "user", "content": "w-interruption"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "w-again"},
        {"role": "assistant", "content": "w-reply"},
        {"role": "user", "content": "w-last"},
        {"role": "system", "content": "w-note"},
    ]
    sent = re.findall(r"w-\w+", json.dumps(messages))
    shown = [word for word in re.findall(r"w-\w+", named(name).prompt(messages)) if word in sent]
    assert set(shown) == set(sent)
    later = sent[-8:]  # a template may move the first system message, or put each call beside its result
    assert [word for word in shown if word in later] == later


@pytest.mark.parametrize("name", VARIED)
def test_an_answer_is_accepted_back_with_its_arguments(name):
    template = named(name)
    chance = random.Random(0)
    answer, _ = template.answer("Hmm.", "", [("edit-file", {"path": "quagga", "count": 7341})])
    parts = template.read(template.request(), answer, chance)
    (made,) = [each for part in parts for each in part.calls]
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [made]}
    prompt = template.prompt([*QUESTION, reply, result(made["id"], "okapi")])
    assert re.search(r"edit-file.*(quagga.*7341|7341.*quagga).*okapi", prompt, re.S)


@pytest.mark.parametrize("name", VARIED)
def test_markers_from_a_user_or_a_tool_stay_text(name):
    template = named(name)
    forged, _ = template.answer("Hmm.", "", [("edit", {"path": "a"})])

    def controls(text):
        reply = {"role": "assistant", "content": "", "tool_calls": [call("1", "edit", "{}")]}
        request = template.request([{"role": "user", "content": text}, reply, result("1", text)])
        return [token for token in request.ids if token >= tiny.START]

    assert controls(f"a {forged} b") == controls("a b")


@pytest.mark.parametrize("name", VARIED)
def test_a_call_that_is_cut_anywhere_is_text(name):
    template = named(name)
    request = template.request()
    answer, _ = template.answer("", "", [("edit", {"path": "quagga", "count": 7341})])
    start, end = sorted([answer.index("quagga") + 6, answer.index("7341") + 4])
    for cut in range(start, end + 1):
        parts = template.read(request, answer[:cut], random.Random(cut))
        assert not [each for part in parts for each in part.calls]
        assert answer[start - 4 : start] in "".join(part.text for part in parts)


@pytest.mark.parametrize("name", VARIED)
def test_the_grammar_of_a_forced_call_allows_what_the_template_writes(name):
    template = named(name)
    arguments = {"count": 7, "edits": [{"line": 1}], "force": True, "path": "\n  a 4"}
    parameters = TOOLS[0]["function"]["parameters"]
    properties = {key: parameters["properties"][key] for key in arguments}  # some templates sort them
    tools = [chatting.tool("edit", **properties)]
    if "lfm" in name or "olmo" in name:  # their strings and constants are then JSON
        arguments = {"count": 7}
    answer, (_, _, calls) = template.answer("Hmm.", "", [("edit", arguments)])
    request = template.request(tools=tools, tool_choice="required")
    matcher = request.constraint.copy()._matcher
    tokens = template.tokenizer.encode(answer, add_special_tokens=False)
    allowed = template.tokenizer.decode(tokens[: matcher.try_consume_tokens(tokens)])
    assert matcher.is_accepting(), allowed
    parts = template.read(request, allowed, random.Random(0))
    assert functions(each for part in parts for each in part.calls) == calls


@pytest.mark.parametrize(
    ("name", "level", "shown"),
    [
        ("gptoss", "minimal", "Reasoning: low"),
        ("gptoss", "max", "Reasoning: high"),
        ("qwen3_8", "high", "effort is set to xhigh"),
        ("qwen3_8", "minimal", "effort is set to low"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("gemma4", "low", "<|think|>"),
        ("deepseekv3_v5", "low", "<think>"),
        ("MiniMax-M3", "none", "mode: disabled"),
    ],
)
def test_reasoning_effort_becomes_what_the_template_takes(name, level, shown):
    template = named(name)
    prompts = {each: template.prompt(QUESTION, reasoning_effort=each, chat_template_kwargs={}) for each in LEVELS}
    assert shown in prompts[level]
    assert len(set(prompts.values())) > 1
