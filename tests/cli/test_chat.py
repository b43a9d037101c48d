"""specloom chat, and what specloom generate shows of thinking and calls."""

import io
import json
import os
import pty
import re
import select
import signal
import sys
import time

import pytest

from specloom.cli.main import main
from specloom.engine.model import Model
from specloom.engine.sampling.sampler import Sampler
from support import chatting
from support.chatting import script, tool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def talk(cli, folder, force, monkeypatch):
    """talk(lines, answer, *flags) gives the outcome, and the prompts that fitted."""

    def run(lines, answer, *flags):
        prompts, generation = [], Model._generation

        def recording(self, *arguments):
            job = generation(self, *arguments)
            prompts.append(self.tokenizer.decode(job.sequence.tokens))
            return job

        monkeypatch.setattr(Model, "_generation", recording)
        monkeypatch.setattr(sys, "stdin", io.StringIO("\r\n".join(lines)))
        script(force, chatting.tokenizer(), answer)
        return cli("chat", folder, *flags), prompts[1:]

    return run


def test_a_piped_conversation_and_its_commands(talk):
    lines = ["One", "", "/system Be kind.", "/help", "//two", "/reset", "/usr/bin?", "/system", "Four", "/exit", "No"]
    outcome, prompts = talk(lines, "<think>Hm.</think>Yes", "--system", "Hey")
    assert (outcome.status, outcome.out) == (0, "Yes\n" * 4)
    reply = "<s>assistant:<think>Hm.</think>Yes<end>"
    assert [prompt.removesuffix("<s>assistant:") for prompt in prompts] == [
        "<s>system:Hey<end><s>user:One<end>",
        f"<s>system:Be kind.<end><s>user:One<end>{reply}<s>user:/two<end>",
        "<s>system:Be kind.<end><s>user:/usr/bin?<end>",
        f"<s>user:/usr/bin?<end>{reply}<s>user:Four<end>",
    ]
    assert outcome.err.count("Hm.") == outcome.err.count("a second") == 4 and "/reset" in outcome.err


def test_a_turn_reuses_all_that_came_before(talk):
    outcome, prompts = talk(["One", "Two"], "Yes")
    assert f"{len(chatting.tokenizer().encode(prompts[0] + 'Yes'))} of the prompt's reused" in outcome.err


def test_a_full_context_forgets_the_oldest_turns_and_a_refusal_ends_nothing(talk):
    lines = [*(f"Message {n}" for n in range(5)), "x" * 200, "/rest", "Last"]
    outcome, prompts = talk(lines, "Yes", "--max-context", 160, "--system", "Hey")
    assert (outcome.status, outcome.out) == (2, "Yes\n" * 6)
    assert all(words in outcome.err for words in ("oldest turns", "the context is 160", 'Did you mean "/reset"'))
    assert prompts[-1].startswith("<s>system:Hey") and "Message 4" in prompts[-1] and "Message 0" not in prompts[-1]


def test_model_text_cannot_steer_the_terminal(talk):
    outcome, _ = talk(["Hi"], "<think>\x1b]0;t\x07</think>[red]a\x1b[2J\r\x9b\u202e\tb")
    assert outcome.out == "[red]a\\x1b[2J\\x9b\\u202e\tb\n" and outcome.err.startswith("\\x1b]0;t\\x07\n")


def test_what_cannot_chat_is_refused_before_the_weights(refused, folder, llama_folder):
    (llama_folder / "chat_template.jinja").unlink()
    assert "no chat template" in refused("chat", llama_folder)
    assert "chat_template" in refused("chat", folder, "--chat-template-kwargs", '{"chat_template": "a"}')


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_a_terminal(folder, monkeypatch):
    start, scripts = chatting.tokenizer().encode("<think>H</think>"), {}

    def endless(self, *_):
        time.sleep(0.01)
        return next(scripts.setdefault(self, iter(start)), ord("z"))

    monkeypatch.setattr(Sampler, "draw", endless)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    child, terminal = pty.fork()  # a fresh process would spend far longer importing
    if not child:
        try:
            sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            main(["chat", str(folder), "--backend", "reference", "--device", "cpu"])
        except SystemExit as ended:
            os._exit(ended.code or 0)
        finally:
            os._exit(1)

    def press(keys, awaited):
        os.write(terminal, keys)
        seen = b""
        while not re.search(awaited, seen, re.DOTALL):
            assert select.select([terminal], [], [], 120)[0], seen
            seen += os.read(terminal, 4096)

    try:
        press(b"", rb"Ctrl-D leaves.*>")
        press(b"dropped\x03", rb"dropped.*\n.*>")
        press(b"ello\x01H\r", rb"\x1b\[2mH\x1b\[0m.*\nzzz")
        press(b"\x03", rb"a second; stopped.*>")
        press(b"\x1b[A", rb"Hello")
        press(b"\r", rb"zzz")
        press(b"\x03", rb"reused; stopped.*>")
        press(b"\x04", rb"\n")
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(child, 0)[1]
        os.close(terminal)
    assert status == 0


def test_generate_shows_thinking_and_calls_apart(cli, folder, force, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([tool("f", a={"type": "integer"})]))
    call = "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"
    script(force, chatting.tokenizer(), f"<think>Hm.</think>Wait.{call}{call}")
    flags = ["generate", folder, "Hi", "--tools", tmp_path / "tools.json", "--tool-format", "xml"]
    outcome = cli(*flags)
    text, *calls = outcome.out.splitlines()
    assert (text, chatting.functions(map(json.loads, calls))) == ("Wait.", [("f", {"a": 1})] * 2)
    assert outcome.err.startswith("Hm.\n")
    report = json.loads(cli(*flags, "--no-parallel-tool-calls", "--json").out)
    assert (report["reasoning"], len(report["tool_calls"]), report["finish_reason"]) == ("Hm.", 1, "tool_calls")


def test_generate_enforces_a_schema_and_a_named_tool(cli, refused, llama_folder):
    assert cli("generate", llama_folder, "Hi", "--json-schema", '{"const": "a"}').out == '"a"\n'
    outcome = cli("generate", llama_folder, "Hi", "--tools", json.dumps([tool("f"), tool("g")]), "--tool-choice", "g")
    assert json.loads(outcome.out)["function"] == {"name": "g", "arguments": {}}
    assert "Invalid type" in refused("generate", llama_folder, "Hi", "--json-schema", '{"type": "a"}')
    assert "missing.json" in refused("generate", llama_folder, "Hi", "--tools", "missing.json")
