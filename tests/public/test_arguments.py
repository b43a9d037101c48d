"""Any value in any argument of a public function works, or raises a SpecloomError that names the argument."""

import inspect
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

import specloom
from specloom import Model, SpecloomError
from specloom.engine.execute.runner import Runner
from specloom.engine.load import filling
from specloom.engine.load.options import LoadOptions
from specloom.engine.model import engine_of, loaded_of
from specloom.engine.parallel.followers import Followers
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.text.prompts import PromptTooLong
from specloom.errors import CheckpointError, RequestError
from specloom.parity.fuzz.campaign import Campaign
from support import odd_values, tiny

CHAT = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
# Valid values that have parts, for the draws that damage one part.
STRUCTURED = {
    "config": tiny.config(),
    "config_overrides": {"rms_norm_eps": 0.1, "rope_parameters": {"rope_type": "default"}, "eos_token_id": [1]},
    "quantize": {"default": "int8"},
    "prompt": [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [TOOL]}],
    "prompts": ["a", [1], CHAT],
    "input_ids": [[1, 2]],
    "attention_mask": [[1, 1]],
    "taps": [0],
    "stop": ["a"],
    "tools": [TOOL],
    "tool_choice": TOOL,
    "json_schema": {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]},
    "chat_template_kwargs": {"speaker": "a"},
}


class Accepted(BaseException):
    """The arguments were taken, and the long work that they ask for would begin."""


def public_functions():
    for name in specloom.__all__:
        if inspect.isfunction(exported := getattr(specloom, name)):
            yield name, exported
        elif not issubclass(exported, Exception):
            for member, method in inspect.getmembers(exported, inspect.isfunction):
                if not member.startswith("_") or member in ("__init__", "__call__"):
                    yield f"{name}.{member}", method


def arguments_of(name, function):
    options = SamplingOptions.model_fields if name.startswith("Model.") else inspect.signature(LoadOptions).parameters
    names = []
    for parameter in inspect.signature(function).parameters.values():
        names += options if parameter.kind is parameter.VAR_KEYWORD else [parameter.name]
    return [name for name in dict.fromkeys(names) if name != "self"]


FUNCTIONS = dict(public_functions())
ARGUMENTS = {name: names for name, function in FUNCTIONS.items() if (names := arguments_of(name, function))}


@pytest.fixture(autouse=True)
def _enclosed(tmp_path, monkeypatch):
    """Offline, in an empty folder, and with no search or other process started."""

    def accept(*_):
        raise Accepted

    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was made"))
    monkeypatch.setattr(Campaign, "run", accept)
    monkeypatch.setattr(Followers, "start", accept)


@pytest.fixture(scope="module")
def valid(llama, tmp_path_factory):
    """A call of each that works. A new function needs one here."""
    folder = tmp_path_factory.mktemp("arguments")
    tiny.saved(folder, num_hidden_layers=1)  # with no tokenizer, which would be most of the time
    asking = {"self": llama, "max_new_tokens": 1}
    return {
        "load": {"source": folder},
        "from_config": {"config": tiny.config(num_hidden_layers=1), "device": "cpu"},
        "module": {"source": tiny.config(num_hidden_layers=1)},
        "compare": {"source": folder},
        "fuzz": {"spec": "llama"},
        "register": {"path": Path(specloom.__file__).parent / "specs/llama.yaml"},
        "Model.__init__": {"self": object.__new__(Model), "loaded": loaded_of(llama), "engine": engine_of(llama)},
        "Model.__call__": {"self": llama, "input_ids": [[1, 2]]},
        "Model.embed": {"self": llama, "texts": ["a"]},
        "Model.generate": asking | {"prompt": CHAT},
        "Model.generate_batch": asking | {"prompts": [CHAT]},
        "Model.stream": asking | {"prompt": CHAT},
    }


def call(name, arguments):
    try:
        if isinstance(result := FUNCTIONS[name](**arguments), Iterator):
            list(result)
    except Accepted:
        pass


def problem(name, arguments, argument, value):
    try:
        call(name, arguments | {argument: value})
    except SpecloomError as error:
        if isinstance(error, PromptTooLong) and argument in ("chat_template_kwargs", "tools"):
            argument = "prompts?"  # the template writes them into it
        message = str(error)
        named = re.search(rf"\b{argument}\b|--{argument.replace('_', '-')}\b", message)
        blamed = re.search(r"\(argument: (.*)\)$", message)
        if not named or (blamed and not re.search(rf"\b{argument}\b", blamed[1])):
            return f"not named: {message[:300]}"
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.200}"
    return None


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_odd_value_in_every_argument(valid, name):
    call(name, valid[name])
    problems = [
        f"{argument} = {label}: {found}"
        for argument in ARGUMENTS[name]
        for label, value in odd_values.catalogue().items()
        if (found := problem(name, valid[name], argument, value))
    ]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_any_value_in_any_argument(valid, name):
    names = ARGUMENTS[name]
    whole = st.tuples(st.sampled_from(names), odd_values.anything)
    parts = [st.tuples(st.just(each), odd_values.damaged(STRUCTURED[each])) for each in names if each in STRUCTURED]

    @settings(max_examples=settings.default.max_examples * (1 + len(names) // 5))
    @given(st.one_of(whole, *parts))
    def check(drawn):
        argument, value = drawn
        assert problem(name, valid[name], argument, odd_values.realized(value)) is None

    check()


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("load", "dtype", np.array(["auto", "cpu"]), "dtype must be text or a dtype, not of type ndarray. It led to"),
        ("load", "source", 5, r"cannot be loaded\. .* \(argument: source\)$"),
        ("load", "spec", "a\0b.yaml", "spec holds a NUL character"),
        ("Model.generate", "prompt", [10**5000], "prompt holds a number that is too large"),
        ("Model.generate", "top_k", torch.ones(2), "top_k cannot be this Tensor"),
        ("Model.generate", "top_p", 2, r"^top_p: [^(]*$"),
        ("Model.__call__", "input_ids", [[9999]], r"outside the vocabulary.* \(argument: input_ids\)$"),
    ],
    ids=lambda _: "",
)
def test_the_message_says_what_is_wrong(valid, name, argument, value, message):
    with pytest.raises(SpecloomError, match=message):
        call(name, valid[name] | {argument: value})


def test_an_error_keeps_its_class():
    with pytest.raises(CheckpointError, match=r"\(argument: source\)$"):
        specloom.load(Path("absent"))


def test_values_outside_the_annotations_work(llama, llama_folder):
    expected = llama.generate([1, 2], 3, stop=["ab"], seed=4, temperature=0.5).token_ids
    model = specloom.load(odd_values.Place(str(llama_folder)), odd_values.Word.AUTO, trust_remote_code=0)
    options = {"stop": ("ab",), "seed": np.int64(4), "temperature": np.float32(0.5)}
    for prompt in ((1, 2), range(1, 3), np.array([1, 2]), torch.tensor([1, 2]), [np.int32(1), np.int64(2)]):
        assert model.generate(prompt, np.int64(3), **options).token_ids == expected
    assert model.generate_batch(iter([[1, 2]]), 3, **options)[0].token_ids == expected
    assert len(model(np.array([[1, 2]]), ((True, True),), output_hidden_states=1).hidden_states) == 3


def test_a_fault_of_ours_is_not_put_down_to_an_argument(llama, llama_folder, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
    monkeypatch.setattr(filling, "transfer", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llama.generate(torch.tensor([1, 2]), np.int64(1))
    with pytest.raises(ZeroDivisionError):
        specloom.load(llama_folder, torch.float32, config_overrides={"rms_norm_eps": 0.1})


def test_the_state_of_a_model_is_not_put_down_to_an_argument():
    model = specloom.from_config(tiny.config())
    with pytest.raises(RequestError, match=r'meta device.*"cpu"\.$'):
        model.generate([1])
    model.close()
    with pytest.raises(RequestError, match=r"closed\.$"):
        model.stream([1])


def test_a_call_that_does_not_fit_the_signature_is_pythons_own_error():
    with pytest.raises(TypeError, match="colour"):
        specloom.load("absent", colour=object())


def test_a_command_does_not_speak_of_pythons_arguments(refused, llama_folder):
    message = refused("check", llama_folder, "--parity", "--quantize", "int8", "--reference", "./absent")
    assert "./absent" in message and "argument:" not in message


def test_listing_the_architectures_imports_no_heavy_package():
    program = "import specloom, sys; specloom.architectures(); sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
