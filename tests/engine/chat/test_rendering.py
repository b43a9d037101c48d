"""Templates write what they do in transformers, and the work that they and their messages can cause is bounded."""

import pytest

from specloom import SpecloomError
from specloom.engine.chat import metering, rendering, sandbox
from specloom.engine.chat.messages import MAX_MESSAGES, normalized
from specloom.engine.chat.metering import Meter
from specloom.engine.chat.spellings import MAX_MARKS
from specloom.engine.chat.values import MAX_VALUES
from specloom.engine.model import inputs_of
from support import chatting, llama_cpp, tiny
from support.chatting import tool, user

CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "x<y"}}}
TURN = [
    *user("Hi <b>"),
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "4", "tool_call_id": CALL["id"], "name": "f"},
    {"role": "assistant", "content": "Four. "},
]
OPEN = {"add_generation_prompt": True}
CONVERSATIONS = [
    ([{"role": "system", "content": "Be brief."}, *user()], OPEN),
    ([*TURN * 3, *user()], OPEN | {"tools": [tool("f", ["a"], a={"type": "string", "description": "é"})]}),
    ([TURN[0], TURN[-1]], {"add_generation_prompt": False, "continue_final_message": True}),
]
DOUBLING = "{%% set n = namespace(x=%s) %%}{%% for _ in range(99) %%}{%% set n.x = %s %%}{%% endfor %%}{{ n.x }}"


@pytest.fixture
def model(llama, monkeypatch):
    monkeypatch.setattr(llama, "tokenizer", tiny.tokenizer())
    return llama


def compare(source):
    """The number of conversations that transformers could render."""
    tokenizer = chatting.tokenizer(template=source)
    tokenizer.bos_token = "<s>"
    count = 0
    for messages, variables in CONVERSATIONS:
        messages = normalized(messages, False)
        try:
            expected = tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception:
            continue
        assert rendering.render(tokenizer, source, messages, variables, Meter()) == expected
        count += 1
    return count


@pytest.mark.parametrize(
    "source",
    [
        chatting.TEMPLATE,
        "{{ '%s:%-5d|%5.2f' % ('a', 3, 1.5) }} {{ '{:>4}{a}'.format(1, a=2) }} {{ '%03d' | format(7) }} {{ 2 ** 10 }}",
        "{{ messages | tojson(indent=2, sort_keys=true) | indent(3) }} {{ '-' * 9 ~ [1] * 2 ~ none ~ absent }}",
        "{{ messages | map(attribute='role') | unique | join(', ') }} {{ '+'.join(['a', 'b'] | map('upper')) }}",
        "{{ [1, 2, 3] | batch(2, 0) | list }} {{ [[1], [2]] | sum(start=[]) }} {{ 2.55 | round(1) }} {{ 4 is even }}",
        "{{ dict(messages[0], a=1) }} {{ dict.fromkeys('ab', 0) }} {{ messages[::-1][0].role.replace('s', 'zz', 1) }}",
        "{% for m in messages if m.content %}{{ loop.revindex }}{{ loop.previtem is defined }}{% break %}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x ~ loop.depth }}{% endfor %}",
        "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{{ caller() if caller }}{% endmacro %}{% call f(9) %}a{% endcall %}",
        "{% set a, b = 1, 2 %}{% set c %}{{ a < b <= 2 }}{% endset %}{% filter upper %}{{ c }}{% endfilter %}",
        "  {% generation %}\n{{ bos_token }}{% endgeneration %}\n{{ strftime_now('%Y') }}{{ 'a b' | wordwrap(1) }}\n",
    ],
    ids=range(11),
)
def test_jinja_means_what_it_does_in_transformers(source):
    assert compare(source) >= 2


@pytest.mark.parametrize(
    "name", ["Qwen--Qwen3-8B", "HuggingFaceTB--SmolLM3-3B", "LiquidAI--LFM2-1.2B", "openai--gpt-oss-20b"]
)
def test_a_published_template_writes_what_it_does_in_transformers(name):
    assert compare(chatting.published_template(name))


def test_each_of_llama_cpps_templates_writes_what_it_does_in_transformers():
    paths = sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja"))
    assert sum(compare(path.read_text()) for path in paths) > 2 * len(paths)


def test_a_template_that_reads_only_parts_is_given_parts(model):
    model.tokenizer.chat_template = (
        "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}:"
    )
    assert inputs_of(model).request(user(), inputs_of(model).defaults).ids == list(b"Hi:")


def refuses(model, source, words):
    model.tokenizer.chat_template = source
    with pytest.raises(SpecloomError, match=f"the chat template .*{words}.* Mend"):
        model.generate(user(), 1)
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    assert model.generate(user(), 2).token_ids == model.generate("Hi", 2).token_ids


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = 'a' * 99999 %}{% for a in s recursive %}{% if loop.depth < 3 %}"
        "{% set _ = loop(s) %}{% endif %}{% endfor %}",
        "{% set r = range(50000) | list %}{{ r | select('in', r) | reject | list }}",
    ],
    ids=range(5),
)
def test_a_template_that_runs_on_is_stopped(model, monkeypatch, source):
    monkeypatch.setattr(metering, "BASE_SECONDS", 0.1)
    refuses(model, source, "processor time")


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"{{{{ {expression} }}}}"
            for expression in [
                "'a' * 10 ** 12",
                "10 ** 12 * [1]",
                "'a'.center(10 ** 12)",
                "'a' | center(10 ** 12)",
                "'a'.zfill(10 ** 12)",
                "'\t'.expandtabs(10 ** 9)",
                "'%999999999999d' % 1",
                "'%*d' | format(10 ** 12, 1)",
                "'{:999999999999}'.format(1)",
                "('a' * 10 ** 6).replace('a', 'b' * 10 ** 6)",
                "('a' * 10 ** 6).join('b' * 10 ** 6)",
                "('a' * 10 ** 6) | join('b' * 10 ** 6)",
                "('a' * 10 ** 6).translate({97: 'b' * 10 ** 6})",
                "'a' | indent(10 ** 12)",
                "[[1]] | tojson(indent=10 ** 12)",
                "[1] | batch(10 ** 12, 0) | list",
                "1 | round(-10 ** 9)",
                "strftime_now('%9999999Y' * 99999)",
            ]
        ),
        DOUBLING % ("'a'", "n.x + n.x"),
        DOUBLING % ("'a'", "n.x ~ n.x"),
        DOUBLING % ("[]", "[n.x, n.x]"),
        DOUBLING % ("{}", "dict(a=n.x, b=n.x)"),
        DOUBLING % ("'\"'", "n.x | tojson"),
        "{% set s = 'a' * 10 ** 6 %}{% for _ in s %}{{ s }}{% endfor %}",
    ],
    ids=range(24),
)
def test_a_template_cannot_fill_memory(model, source):
    refuses(model, source, "text or list past its limit")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ 9 ** (9 ** 9) }}", "128 bits"),
        (DOUBLING % ("3", "n.x * n.x"), "128 bits"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nests calls"),
        ("{{ '{:{}}'.format(1, 10 ** 12) }}", "field within a field"),
        ("{% for _ in range(999) %}{% set s = 'a' * 10 ** 6 %}{% endfor %}", "uses memory"),
        ("a" * (sandbox.MAX_SOURCE + 1), "262,145 characters"),
        ("{{[" + "a," * sandbox.MAX_NODES + "]}}", "statements and expressions number"),
        ("{{" + "a+" * 900 + "a}}", "depths"),
        ("".join(f"{{% if a{n} %}}{{% endif %}}" for n in range(1500)), "branches times"),
        ("".join(f"{{% set a{n} = 1 %}}" for n in range(400)) + "{% include a %}" * 400, "compiles to code"),
        ("{{" + "(" * 5000 + "}}", "cannot be compiled"),
    ],
    ids=range(11),
)
def test_the_other_limits_of_a_template(model, source, words):
    refuses(model, source, words)


@pytest.mark.parametrize(
    "source",
    ["{{ dict.update(messages[0], a=1) }}", "{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}", "{{ lipsum() }}"],
)
def test_a_template_can_neither_change_its_messages_nor_reach_python(model, source):
    model.tokenizer.chat_template = source
    with pytest.raises(SpecloomError, match="refused these messages"):
        model.generate(user(), 1)


def test_the_limits_grow_with_the_conversation():
    source = (
        "{% set n = namespace(all=[]) %}{% for m in messages %}{% set n.all = n.all + [dict(m)] %}{% endfor %}"
        "{{ n.all | map(attribute='content') | join }}"
    )
    messages = user("a" * 2**13) * 500
    assert rendering.render(tiny.tokenizer(), source, messages, OPEN, Meter()) == "a" * 2**13 * 500


@pytest.mark.parametrize(
    ("unused", "words"),
    [("<a" * (MAX_MARKS + 1), "262,144 signs"), ([[0] * 1024] * (MAX_VALUES // 1024), "limit of 524,288")],
    ids=["signs", "values"],
)
def test_variables_are_bounded_even_if_the_template_ignores_them(model, unused, words):
    with pytest.raises(SpecloomError, match=words):
        model.generate(user(), 1, chat_template_kwargs={"unused": unused})


def test_a_run_of_one_sign_is_marked_once(model):
    expected = model.generate(user(), 2)
    assert model.generate(user(), 2, chat_template_kwargs={"unused": "<" * 4 * MAX_MARKS}) == expected
    assert inputs_of(model).request(user("<<<end>"), inputs_of(model).defaults).ids.count(tiny.END) == 1


def test_messages_are_bounded():
    with pytest.raises(SpecloomError, match="limit of 32,768"):
        normalized(user() * (MAX_MESSAGES + 1), False)
    with pytest.raises(SpecloomError, match="limit of 524,288"):
        normalized([{"role": "user", "content": "a", "other": [0] * 1024}] * 512, False)
