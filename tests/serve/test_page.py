"""The chat page in headless Chromium, against a tiny model whose answers are scripted."""

import itertools
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import specloom
from specloom.engine.model import engine_of
from support import chatting, vision
from support.serving import PATIENCE, in_thread, until

PHONE = {"width": 360, "height": 640}
HOSTILE = (
    '<img src="/seen" onerror="window.ran = 1"><script>window.ran = 1</script> '
    "[a](javascript:window.ran=1) [b](/seen) &lt;"
)
MARKDOWN = {
    "# Title\ntext": "<h1>Title</h1><p>text</p>",
    "**a *b* c** and *d **e** f* ~~g~~ ***h***": (
        "<p><strong>a <em>b</em> c</strong> and <em>d <strong>e</strong> f</em> <del>g</del> "
        "<strong><em>h</em></strong></p>"
    ),
    r"snake_case_name 2*3*4 a * b \*c\* `*d*` ``a`b``": (
        "<p>snake_case_name 2*3*4 a * b *c* <code>*d*</code> <code>a`b</code></p>"
    ),
    "```py\n  if a:\n\n    <b>\n```\nafter": "<pre><code>  if a:\n\n    &lt;b&gt;</code></pre><p>after</p>",
    "````\n```\nstill open": "<pre><code>```\nstill open</code></pre>",
    "3. a\n   - b\n\n4. c\n   ```\n   d\n   ```": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p><pre><code>d</code></pre></li></ol>'
    ),
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "| a | b |\n|--|:-:|\n| `c` | d \\| e |": (
        "<table><tr><th>a</th><th>b</th></tr><tr><td><code>c</code></td><td>d | e</td></tr></table>"
    ),
}
RENDER = """async (text) => {
  const { markdown } = await import("./page/markdown.js");
  const holder = document.createElement("div");
  holder.append(...markdown(text));
  return { html: holder.innerHTML, text: holder.textContent };
}"""

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not program:
        pytest.skip("Chromium is not installed")
    loopback_only = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=loopback_only)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return specloom.load(chatting.saved(tmp_path_factory.mktemp("model")), device="cpu")


@pytest.fixture
def visit(browser, model):
    """Opens the page of a new server. No test may raise an error in it, or make it ask for anything else."""
    requests = []
    errors = []
    with ExitStack() as stack:

        def opened(served=model, **settings):
            server = stack.enter_context(in_thread(served, **settings))
            page = stack.enter_context(browser.new_context(viewport=PHONE)).new_page()
            page.on("request", lambda request: requests.append(request.url.removeprefix(str(server.http.base_url))))
            page.on("pageerror", errors.append)
            page.goto(str(server.http.base_url))
            return page

        yield opened
    assert errors == []
    assert [url for url in requests if url != "/" and not url.startswith(("/page/", "/v1/", "data:"))] == []


def say(page, text):
    """By keyboard alone. Returns the body of the request."""
    page.keyboard.insert_text(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def finished(page):
    answer = page.get_by_role("article", name="Answer").last
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def test_a_conversation_with_folded_thinking_and_a_retry(visit, model, force):
    page = visit()
    expect(page.get_by_role("heading", level=1)).to_have_text("tiny")
    chatting.script(force, model.tokenizer, "<think>Hm.</think>It is **four**.")
    say(page, "2 + 2?")
    answer = finished(page)
    expect(answer.locator("strong")).to_have_text("four")
    expect(answer.locator(".note")).to_contain_text("21 tokens, the first after")
    expect(answer.get_by_text("Hm.")).to_be_hidden()
    answer.locator("summary").press("Enter")
    expect(answer.get_by_text("Hm.")).to_be_visible()

    page.get_by_label("Message").focus()
    history = [
        {"role": "user", "content": "2 + 2?"},
        {"role": "assistant", "content": "It is **four**.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Sure?"},
    ]
    assert say(page, "Sure?")["messages"] == history
    finished(page)
    chatting.script(force, model.tokenizer, "Yes.")
    page.keyboard.press("Tab")
    with page.expect_request("**/chat/completions") as again:
        page.keyboard.press("Enter")
    assert again.value.post_data_json["messages"] == history
    expect(page.locator(".text")).to_have_text(["It is four.", "Yes."])

    page.get_by_role("button", name="New chat").click()
    assert say(page, "Hi")["messages"] == chatting.user("Hi")


def test_escape_stops_an_answer_and_keeps_what_came(visit, model, force):
    page = visit()
    stopped = []

    def slow_after_a_word():
        yield from model.tokenizer.encode("Well then ", add_special_tokens=False)
        until(lambda: stopped)
        yield from itertools.repeat(model.tokenizer.encode("x", add_special_tokens=False)[0])

    force(slow_after_a_word())
    say(page, "Go on")
    expect(page.locator(".text")).to_contain_text("W")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    before = engine_of(model).stats().generated
    page.keyboard.press("Escape")
    expect(finished(page).locator(".note")).to_have_text("Stopped.")
    stopped.append(True)
    until(lambda: not engine_of(model).stats().running)
    assert engine_of(model).stats().generated - before < 2000  # the context would allow twice as many
    expect(page.locator(".text")).to_contain_text("W")


def test_the_key_and_the_settings(visit, model, force):
    page = visit(api_key="sesame")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("The server refused this key.")).to_be_visible()
    for label, value in {"API key": "sesame", "System prompt": "Be brief.", "Temperature": "0", "Longest": "3"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Done").click()
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("tiny")
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")
    chatting.script(force, model.tokenizer, "abcdef")
    body = say(page, "Hi")
    assert (body["messages"][0]["content"], body["temperature"], body["max_tokens"]) == ("Be brief.", 0, 3)
    assert "top_p" not in body
    expect(finished(page)).to_contain_text("abc Cut off", use_inner_text=True)


def test_an_error_is_shown_and_the_message_is_kept(visit):
    page = visit(max_body=1000)
    say(page, "long " * 300)
    expect(page.locator("#error")).to_contain_text("body")
    expect(page.get_by_role("article")).to_have_text(["long " * 300])
    expect(page.get_by_role("button", name="Retry")).to_be_enabled()


def test_text_stays_text_and_fits_a_phone(visit, model, force):
    page = visit()
    wide = f"\n\n{'w' * 120}\n\n```\n{'c' * 120}\n```\n\n{'| cell ' * 12}\n{'|---' * 12}"
    picture = "\n\n![picture](https://example.com/a.png)"
    chatting.script(force, model.tokenizer, f"<think>{HOSTILE}</think>{HOSTILE}{picture}{wide}")
    say(page, HOSTILE)
    answer = finished(page)
    for place in (page.locator(".user"), answer.locator(".thought"), answer.locator("p").first):
        expect(place).to_have_text(HOSTILE)
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a.png")
    expect(answer.locator("th")).to_have_count(12)
    assert page.locator("#log :is(img, script)").count() == 0
    assert page.evaluate("window.ran") is None
    assert page.evaluate("['html', 'main'].map(name => document.querySelector(name).scrollWidth)") == [360, 360]
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_markdown(visit):
    page = visit()
    assert {text: page.evaluate(RENDER, text)["html"] for text in MARKDOWN} == MARKDOWN
    for marker in ("> ", "- ", "*a ", "[", "[a](", "` ``", "1. > "):
        assert page.evaluate(RENDER, marker * 20_000 + "end")["text"].endswith("end")


def test_an_image_is_sent_with_the_message_and_comes_back_if_it_is_refused(visit, tmp_path):
    vision.saved(tmp_path, "idefics3")
    data = vision.file_of(vision.picture())
    for page, taken in ((visit(specloom.load(tmp_path, device="cpu", max_context=160)), True), (visit(), False)):
        page.locator("#picker").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": data})
        expect(page.locator("#tray img")).to_have_count(1)
        page.get_by_label("Message").focus()
        image, _ = say(page, "What?")["messages"][0]["content"]
        assert image["image_url"]["url"] == vision.data_url(data)
        if taken:
            expect(finished(page).locator(".note")).to_contain_text("token")
        else:
            expect(page.locator("#error")).to_contain_text("image input")
        expect(page.locator("#tray img")).to_have_count(int(not taken))
