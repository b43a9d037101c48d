"""specloom chat, and what specloom generate shows of thinking and calls."""

import io
import json
import os
import pty
import re
import select
import shutil
import signal
import sys
import time
from contextlib import contextmanager

import pytest

from specloom.cli.main import main
from specloom.engine.inputs import InputProcessor
from specloom.engine.sampling.sampler import Sampler
from support import chatting, gguf_files
from support.chatting import script, tool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def talk(cli, folder, force, monkeypatch):
    """talk(lines, answer, *flags) gives the outcome, and the prompts that fitted."""

    def run(lines, answer, *flags):
        prompts = []
        generation = InputProcessor.generation

        def recording(self, *arguments):
            job = generation(self, *arguments)
            prompts.append(self.tokenizer.decode(job.sequence.tokens))
            return job

        monkeypatch.setattr(InputProcessor, "generation", recording)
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


def test_a_hub_model_with_no_template_is_refused_before_the_download(hub, cli, refused, llama_folder, monkeypatch):
    shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))
    assert "org/model has no chat template" in refused("chat", "org/model")
    assert "tokenizer.json" in hub.downloads and "model.safetensors" not in hub.downloads

    shutil.copy(llama_folder / "chat_template.jinja", hub.folder)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert cli("chat", "org/other", "--max-new-tokens", 2).status == 0
    assert "model.safetensors" in hub.downloads


def test_a_hub_gguf_with_no_template_is_refused_before_the_download(hub, cli, refused, llama_reference, monkeypatch):
    vocabulary = gguf_files.vocabulary()
    gguf_files.saved(hub.folder / "m-A.gguf", llama_reference, vocabulary | {"tokenizer.chat_template": None})
    gguf_files.saved(hub.folder / "m-B.gguf", llama_reference, vocabulary)
    assert "no chat template" in refused("chat", "org/model:A")
    assert hub.downloads == []

    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert cli("chat", "org/model:B", "--max-new-tokens", 2).status == 0
    assert hub.downloads == ["m-B.gguf"]


def test_generate_goes_on_from_a_saved_conversation(talk, cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["Gone", "/clear", "Café", "/save", "/save my chat.json", "Next"]
    outcome, prompts = talk(lines, "<think>Hm.</think>Yes", "--system", "Hey")
    dated, named = sorted(tmp_path.iterdir())
    assert outcome.status == 0 and f"saved in {dated.name}" in outcome.err
    assert (named.name, named.stat().st_mode & 0o777, named.read_text()) == ("my chat.json", 0o600, dated.read_text())
    assert json.loads(named.read_text()) == [
        {"role": "system", "content": "Hey"},
        {"role": "user", "content": "Café"},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."},
    ]
    report = json.loads(cli("generate", folder, "Next", "--messages", named, "--prompt-logprobs", 0, "--json").out)
    seen = [entry["token_id"] for entry in report["prompt_logprobs"][1:]]
    assert seen == chatting.tokenizer().encode(prompts[-1], add_special_tokens=False)[1:]


def test_generate_refuses_messages_that_it_cannot_use(refused, llama_folder):
    flags = ["generate", llama_folder, "Hi", "--messages"]
    assert "list of messages" in refused(*flags, '{"role": "user"}')
    assert "list of messages" in refused(*flags, "[1]")
    assert "--raw" in refused(*flags, "[]", "--raw")
    (llama_folder / "chat_template.jinja").unlink()
    assert "chat template" in refused(*flags, json.dumps(chatting.user()))


def test_save_keeps_the_turns_that_a_full_context_forgot(talk, tmp_path):
    said = [f"Message {n}" for n in range(8)]
    _, prompts = talk([*said, f"/save {tmp_path}/all.json"], "Yes", "--max-context", 160)
    assert said[0] not in prompts[-1]
    assert [message["content"] for message in json.loads((tmp_path / "all.json").read_text())[::2]] == said


def test_a_save_that_fails_harms_nothing_and_the_chat_goes_on(talk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text("mine")
    faults = {"taken": "already exists", ".": "already exists", "absent/a": "No such file", "absent/": "No such file"}
    faults |= {"x" * 300: "too long", "a\0b": "null"}
    outcome, _ = talk(["/save early", "One", *(f"/save {name}" for name in faults), "Two"], "Yes")
    assert (outcome.status, outcome.out) == (2, "Yes\n" * 2)
    errors = [line for line in outcome.err.splitlines() if line.startswith("error: ")]
    for words, error in zip(["no conversation", *faults.values()], errors, strict=True):
        assert words in error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken": "mine"}


@pytest.fixture
def terminal(folder, tmp_path, monkeypatch):
    """`with terminal(*flags) as press` runs a chat on a pseudo-terminal. press(keys, pattern) awaits the pattern."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("NO_COLOR", raising=False)

    @contextmanager
    def run(*flags):
        child, screen = pty.fork()  # a fresh process would spend far longer importing
        if not child:
            try:
                sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w")
                signal.signal(signal.SIGINT, signal.default_int_handler)
                main(["chat", str(folder), "--backend", "reference", "--device", "cpu", *map(str, flags)])
            except SystemExit as ended:
                os._exit(ended.code or 0)
            finally:
                os._exit(1)

        def press(keys, awaited):
            os.write(screen, keys)
            seen = b""
            while not re.search(awaited, seen, re.DOTALL):
                assert select.select([screen], [], [], 120)[0], seen
                seen += os.read(screen, 4096)

        try:
            yield press
            press(b"\x04", rb"\n")
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitpid(child, 0)[1]
            os.close(screen)
        assert status == 0

    return run


forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
READY = rb"Ctrl-D leaves.*>"
ANSWERED = rb"Yes.*a second.*>"


@forks
def test_in_a_terminal(terminal, monkeypatch):
    start, scripts = chatting.tokenizer().encode("<think>H</think>"), {}

    def endless(self, *_):
        time.sleep(0.01)
        return next(scripts.setdefault(self, iter(start)), ord("z"))

    monkeypatch.setattr(Sampler, "accept", endless)
    with terminal() as press:
        press(b"", READY)
        press(b"dropped\x03", rb"dropped.*\n.*>")
        press(b"ello\x01H\r", rb"\x1b\[2mH\x1b\[0m.*\nzzz")
        press(b"\x03", rb"a second; stopped.*>")
        press(b"\x1b[A", rb"Hello")
        press(b"\r", rb"zzz")
        press(b"\x03", rb"reused; stopped.*>")


@forks
def test_several_lines_are_one_message_and_a_later_run_recalls_them(terminal, force, tmp_path):
    script(force, chatting.tokenizer(), "Yes")
    saved = tmp_path / "saved.json"
    with terminal() as press:
        press(b"", READY)
        press(b"/help\r", rb"/clear.*/save \[FILE\].*Alt-Enter.*>")
        press(b"/sav\r", rb'Did you mean "/save".*//.*>')
        press(b"one\x1b\rtwo\r", ANSWERED)
        press(b"\x1b[200~pasted\r\r/exit\x1b[201~\r", ANSWERED)
        press(f"/save {saved}\r".encode(), rb"is saved.*>")
        press(b"remembered\r", ANSWERED)
    assert [message["content"] for message in json.loads(saved.read_text())[::2]] == ["one\ntwo", "pasted\n\n/exit"]
    assert (tmp_path / "state/specloom/chat_history").stat().st_mode & 0o777 == 0o600
    with terminal() as press:
        press(b"", READY)
        press(b"\x1b[A", rb"remembered")
        press(b"\r", ANSWERED)


@forks
def test_the_history_can_be_moved_or_refused_and_is_not_needed(terminal, refused, folder, tmp_path):
    for flags in (["--no-history"], ["--history", tmp_path / "mine"]):
        with terminal(*flags) as press:
            press(b"", READY)
            press(b"/clear\r", rb"forgotten.*>")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    assert "/clear" in (tmp_path / "mine").read_text()
    assert "Pass one" in refused("chat", folder, "--no-history", "--history", tmp_path / "mine")
    (tmp_path / "state").touch()
    with terminal() as press:
        press(b"", rb"history is not kept.*" + READY)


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


def test_generate_enforces_a_schema_and_a_named_tool(cli, refused, llama_folder, folder):
    assert cli("generate", llama_folder, "Hi", "--json-schema", '{"const": "a"}').out == '"a"\n'
    assert cli("generate", llama_folder, "Hi", "--regex", "a{3}b").out == "aaab\n"
    forcing = ["--tools", json.dumps([tool("f"), tool("g")]), "--tool-choice", "g", "--reasoning-effort", "none"]
    outcome = cli("generate", folder, "Hi", *forcing)
    assert json.loads(outcome.out)["function"] == {"name": "g", "arguments": {}}
    assert "Invalid type" in refused("generate", llama_folder, "Hi", "--json-schema", '{"type": "a"}')
    assert "missing.json" in refused("generate", llama_folder, "Hi", "--tools", "missing.json")
