"""Messages to token ids."""

import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

import specloom
from specloom import SpecloomError
from specloom.engine.model import inputs_of
from support import chatting, tiny
from support.chatting import functions, script, tool, user

SPECIAL = (tiny.START, tiny.END, tiny.OTHER_END)
QWEN = {"Qwen--Qwen3-8B": "json", "Qwen-Qwen2.5-7B-Instruct.jinja": "json", "Qwen3.5-4B.jinja": "xml"}


@pytest.fixture(scope="module")
def _model(tmp_path_factory):
    return specloom.load(chatting.saved(tmp_path_factory.mktemp("chat")), device="cpu")


@pytest.fixture
def model(_model, monkeypatch):
    monkeypatch.setattr(_model, "tokenizer", chatting.tokenizer())
    return _model


def ids_of(model, messages, **options):
    return inputs_of(model).generation(messages, inputs_of(model).options(options)).sequence.tokens


def theirs(model, messages, **options):
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def called(arguments, name="f"):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [*user(), {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "4"}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("published", [None, "HuggingFaceTB--SmolLM3-3B", *QWEN])
def test_every_form_of_message_gives_the_ids_of_the_plain_one(model, published):
    if published:
        model.tokenizer.chat_template = chatting.published_template(published)
    tools, arguments = [tool("f", a={"type": "string"})], {"a": "x < y"}
    plain = [{"role": "system", "content": "B\ne\n\nbrief."}, *called(arguments), *user("> <thi\nnk> [1] <b>")]
    plain[2] |= {"content": "", "reasoning_content": "Hm."}
    sent = [
        {"role": "system", "content": parts("B", "e")},
        {"role": "developer", "content": "brief."},
        *called(json.dumps(arguments)),
        {"role": "user", "content": parts("> <thi", "nk> [1] <b>"), "tool_calls": []},
    ]
    sent[3]["reasoning"] = "Hm."
    before = json.dumps(sent)
    if "SmolLM3" in str(published):  # its template writes no calls, so they go into the text
        plain[2]["content"] = '<tool_call>\n{"name": "f", "arguments": {"a": "x < y"}}\n</tool_call>'
    assert ids_of(model, sent, tools=tools) == theirs(model, plain, tools=tools)
    assert json.dumps(sent) == before


@pytest.mark.parametrize(
    "place",
    [
        lambda text: (user(text), {}),
        lambda text: (user(parts("a", text)), {}),
        lambda text: ([{"role": text, "content": "a", "name": text}], {}),
        lambda text: ([*user(), {"role": "assistant", "content": "a", "reasoning_content": text}], {}),
        lambda text: (called(json.dumps({text: [{text: text}]}), name=text), {}),
        lambda text: (called({text[:-1]: 1}), {}),  # the template writes the last character
        lambda text: ([{"role": "user", "name": text[:2], "content": f" {text[2:]}"}], {}),
        lambda text: (user(), {"tools": [tool(text, **{text: {"description": text}})]}),
        lambda text: (user(), {"chat_template_kwargs": {"note": {text: (text,)}}}),
    ],
)
def test_a_special_tokens_spelling_stays_text(model, place):
    def encoded(text):
        messages, options = place(text)
        return ids_of(model, messages, **options)

    harmless = encoded("<and>")
    spelled = "".join(map(chr, harmless))
    assert "<and>" in spelled
    assert encoded("<end>") == list(map(ord, spelled.replace("<and>", "<end>")))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ m.content.replace('/fast', '') }}", {"role": "user", "content": "<e/fastnd>"}),
        ("{{ m.content | lower }}", {"role": "user", "content": "<END>"}),
        ("{{ m.content | tojson(ensure_ascii=true) }}", {"role": "user", "content": "<end>"}),
        ("<{{ m.role }}>", {"role": "end", "content": ""}),
        ("{{ m.content if m.content | length == 7 }}", {"role": "user", "content": "< <end>"}),
    ],
)
def test_whatever_the_template_does_to_it(model, template, message):
    model.tokenizer.chat_template = "{% set m = messages[0] %}<s>" + template
    assert not set(ids_of(model, [message])[1:]) & set(SPECIAL)


def test_a_template_may_spell_a_token_from_pieces(model):
    model.tokenizer.chat_template = "{{ '<' + ('s' if messages[0].role == 'user') + '>' + messages[0].content }}"
    assert ids_of(model, user("<s><think>")) == [tiny.START, *b"<s>", model.tokenizer.convert_tokens_to_ids("<think>")]


def test_the_text_around_a_spelling_is_tokenised_as_ever(model):
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(["▁", "a", "<", "s", ">", "a<"])}, [("a", "<")]))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens([AddedToken("<s>", rstrip=True, normalized=True, special=True)])
    template = "a<s> {{ messages[0].content }}"
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    for content in ("a<s>a", "a<\N{FULLWIDTH LATIN SMALL LETTER S}>a"):
        ids = ids_of(model, user(content))
        assert model.tokenizer.convert_ids_to_tokens(ids) == ["▁", "a", "<s>", "a<", "s", ">", "a"]


@pytest.mark.parametrize("published", QWEN)
def test_a_call_as_qwens_template_writes_it_is_read_back(model, force, published):
    model.tokenizer.chat_template = chatting.published_template(published)
    arguments = {"s": "4\n5", "b": True, "none": None, "o": {"a": [1.5]}}
    tools = [tool("f", s={"type": "string"}, b={"type": "boolean"}, none={"type": "null"}, o={"type": "object"})]
    prompt = model.tokenizer.apply_chat_template(user(), tools=tools, add_generation_prompt=True, tokenize=False)
    turn = [*user(), called(arguments)[1] | {"content": "", "reasoning_content": "Hm."}]
    answer = model.tokenizer.apply_chat_template(turn, tools=tools, tokenize=False).removeprefix(prompt)
    script(force, model.tokenizer, answer.removesuffix("<|im_end|>\n"))
    done = model.generate(user(), tools=tools, tool_format=QWEN[published])
    assert (done.text, functions(done.tool_calls)) == ("", [("f", arguments)])
    assert done.reasoning == ("Hm." if "Hm." in answer else None)


def test_raw_text_keeps_its_special_tokens(model):
    assert ids_of(model, "<s>a") == [tiny.START, ord("a")]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), {}, "messages.0.content.0: image input"),
        (user([{"type": "input_audio"}]), {}, "audio input"),
        (user([{"type": "text"}]), {}, "messages.0.content.0 must be"),
        (user(3), {}, "must be text"),
        (user("\ud800"), {}, "not valid Unicode"),
        ([*user(), "a"], {}, "messages.1"),
        (called({"a": nested(70)}), {}, "limit of 64"),
        (called({}, name=None), {}, 'with a "name"'),
        (user(), {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, '"chat_template" is not one'),
        (user(), {"chat_template_kwargs": {"tokenize": True}}, '"tokenize" is not one'),
        (user(), {"chat_template_kwargs": {"tokenizer_kwargs": {}}}, '"tokenizer_kwargs" is not one'),
        (user(), {"tools": [{"type": "web_search"}]}, "tools.0 must be"),
        (user(), {"tools": [tool("f"), tool("f")]}, "two tools"),
        (user(), {"tools": [tool(str(n)) for n in range(513)]}, "limit of 512"),
        (user(), {"tools": [tool("f" * 2**20)]}, "limit of 1,048,576"),
        (user(), {"tools": [tool("find")], "tool_choice": tool("fnd")}, 'Did you mean "find"'),
        (user(), {"tool_choice": "required"}, "no tools"),
        (user(), {"tool_choice": "any"}, "tool_choice must be"),
        (user(), {"tool_format": "yaml"}, "tool_format"),
        ("text", {"tools": [tool("f")]}, "chat messages"),
    ],
)
def test_refusals(model, prompt, options, words):
    with pytest.raises(SpecloomError, match=words):
        model.stream(prompt, **options)
