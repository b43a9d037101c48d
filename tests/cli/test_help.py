"""What --help shows, and the flags that scripts already rely on."""

import re

import pytest
import typer

from specloom.cli.main import app

GROUP = typer.main.get_command(app)

# The flags of release 0.1.0. Those that end with = take a value.
LOADING = """--dtype= --device= --backend= --spec= --revision= --trust-remote-code --set= --quantize= --max-context=
    --max-batch-tokens= --memory= --kv-dtype= --prefix-cache --no-prefix-cache --speculate= --cuda-graphs
    --no-cuda-graphs --embedding-device= --expert-cache= --expert-prefetch --no-expert-prefetch --tensor-parallel="""
SAMPLING = """--chat-template-kwargs= --max-new-tokens= --temperature= --top-k= --top-p= --min-p= --repetition-penalty=
    --presence-penalty= --frequency-penalty= --seed= --stop= --ignore-eos"""
RELEASED = {
    "generate": f"""--raw --json-schema= --tools= --tool-choice= --parallel-tool-calls --no-parallel-tool-calls
        --tool-format= --logprobs= --prompt-logprobs= --json {SAMPLING} {LOADING}""",
    "chat": f"--system= --history= {SAMPLING} {LOADING}",
    "serve": f"""--host= --port= --api-key= --served-name= --tool-format= --log-requests --max-queue= --max-body=
        --client-timeout= --drain= --replicas= --ray-address= --replica-cpus= {LOADING}""",
    "show": "--diagram",
    "check": f"--parity --reference= --text= --json {LOADING}",
    "convert": "--quantize= --spec= --revision= --trust-remote-code --set= --json",
    "fuzz": """--all --examples= --seed= --backend= --tensor-parallel= --reference= --trust-remote-code --replay=
        --save= --mutate --json""",
    "new": "--output= -o= --force --examples= --seconds= --trust-remote-code --json",
    "schema": "",
    "bench": f"--concurrency= --input-len= --output-len= --repeats= --profile --json {LOADING}",
    "eval": LOADING,
    "list": "--json",
}


@pytest.fixture
def help_of(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *command: re.sub(r"\x1b\[[\d;]*m", "", cli(*command, "--help").out)


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_flag_is_still_accepted(name):
    accepted = set()
    for parameter in GROUP.commands[name].params:
        if parameter.param_type_name == "option":
            suffix = "" if parameter.is_flag else "="
            accepted |= {flag + suffix for flag in parameter.opts + parameter.secondary_opts}
    assert set(RELEASED[name].split()) - accepted == set()


def test_the_last_spelling_of_a_switch_wins():
    def prefix_cache(*flags):
        return GROUP.commands["check"].make_context("check", ["model", *flags]).params["prefix_cache"]

    assert prefix_cache() and prefix_cache("--no-prefix-cache", "--prefix-cache")
    assert not prefix_cache("--prefix-cache", "--no-prefix-cache")


@pytest.mark.parametrize("name", GROUP.commands)
def test_help_is_whole_and_plain_at_80_columns(help_of, name):
    shown = help_of(name)
    assert not re.search("…|bool|--no-no-", shown)
    assert max(map(len, shown.splitlines())) <= 80
    listed = re.findall(r"^│ [ *]*(--[\w-]+)", shown, re.MULTILINE)
    assert not [flag for flag in listed if flag.replace("--", "--no-") in shown.split() and flag != "--history"]
    for parameter in GROUP.commands[name].params:
        assert parameter.help.endswith("."), parameter.name
        assert parameter.help.split()[-1] in shown
        if parameter.param_type_name == "option":
            changes_the_default = parameter.secondary_opts if parameter.default is True else parameter.opts
            assert changes_the_default[0] in listed


def test_commands_and_flags_are_grouped_by_purpose(help_of):
    def panels(shown):
        return dict(re.findall(r"╭─ (.+?) ─+╮\n(.*?)╰", shown, re.DOTALL))

    commands = panels(help_of())
    assert "bool" not in commands.pop("Options")
    assert len(commands) == 3 and " chat " in commands["Run a model"]
    words = " ".join("".join(commands.values()).replace("│", " ").split())
    for name, command in GROUP.commands.items():
        assert f"{name} {command.help.splitlines()[0]}" in words
    flags = panels(help_of("generate"))
    assert "--kv-dtype" in flags["Memory"] and "--no-prefix-cache" in flags["Speed"]
