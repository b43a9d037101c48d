"""Real coding agents, set up as docs/agents.md says, and a scripted model that has each of them mend a file."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import specloom
from specloom.serve.api.metrics import Metrics
from support.serving import answering, in_thread, xml_call

KEY = "made-up"
TASK = "Correct the spelling in greeting.py."
BEFORE = 'def greet():\n    return "helo, wörld"\n'
OLD_LINE = '    return "helo, wörld"'
NEW_LINE = '    return "hello, wörld"'
LAST_WORDS = "The spelling is corrected."

_PATIENCE = 300  # seconds


def claude(url, file):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "tiny",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "tiny" for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }
    calls = [
        xml_call("Read", file_path=file),
        xml_call("Edit", file_path=file, old_string=OLD_LINE, new_string=NEW_LINE),
    ]
    return ["--permission-mode", "acceptEdits", "--print"], variables, calls


def codex(url, file):
    config = f"""
        model = "tiny"
        model_provider = "specloom"
        model_context_window = 65536
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false

        [model_providers.specloom]
        name = "specloom"
        base_url = "{url}/v1"
        env_key = "SPECLOOM_API_KEY"
    """
    Path.home().joinpath(".codex").mkdir()
    Path.home().joinpath(".codex", "config.toml").write_text(config)
    patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-{OLD_LINE}\n+{NEW_LINE}\n*** End Patch"
    calls = [
        xml_call("exec_command", cmd=f"cat {file.name}"),
        xml_call("exec_command", cmd=f"apply_patch <<'EOF'\n{patch}\nEOF"),
    ]
    return ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"], {"SPECLOOM_API_KEY": KEY}, calls


def opencode(url, file):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:SPECLOOM_API_KEY}"},
        "models": {"tiny": {"limit": {"context": 65536, "output": 8192}}},
    }
    config = {"model": "specloom/tiny", "provider": {"specloom": provider}, "autoupdate": False, "share": "disabled"}
    file.with_name("opencode.json").write_text(json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    variables = {"SPECLOOM_API_KEY": KEY} | {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    calls = [xml_call("read", filePath=file), xml_call("edit", filePath=file, oldString=OLD_LINE, newString=NEW_LINE)]
    return ["run"], variables, calls


AGENTS = {"claude": claude, "codex": codex, "opencode": opencode}


def mend_a_file(checkpoint, program):
    """For `hosts.run_alone`. Prints what happened, as JSON."""
    file = Path.home() / "project" / "greeting.py"
    file.parent.mkdir()
    file.write_text(BEFORE)
    model = specloom.load(checkpoint, device="cpu", memory="512MiB")
    with in_thread(model, api_key=KEY) as server, pytest.MonkeyPatch.context() as patch:
        flags, variables, calls = AGENTS[Path(program).name](f"http://127.0.0.1:{server.port}", file)
        turns = [*calls, LAST_WORDS]
        counts = []  # of each request: the tokens of its prompt, and how many of them were cached
        patch.setattr(Metrics, "record", lambda *figures: counts.append(figures[4:6]))

        def reply(prompt):
            if "<tools>" not in prompt:
                return "</think>\n\nA title"
            done = prompt.count("<tool_response>")
            return f"Step {done}.\n</think>\n\n{turns[min(done, len(calls))]}"

        with answering(model.tokenizer, reply) as prompts:
            agent = subprocess.run(
                [program, *flags, TASK],
                cwd=file.parent,
                env={name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR")} | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_PATIENCE,
            )
        statuses = [line for line in server.http.get("/metrics").text.splitlines() if "responses_total{" in line]
    outcome = {"status": agent.returncode, "out": agent.stdout, "err": agent.stderr, "file": file.read_text()}
    print(json.dumps(outcome | {"prompts": prompts, "counts": counts, "responses": statuses}))
