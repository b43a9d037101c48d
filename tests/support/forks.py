"""Forks of a process whose torch has several threads, as a program: each argument names a scene to play."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import specloom

PATIENCE = 120  # seconds: only a child that hangs waits so long
PROMPT = list(range(3, 60))
CHAT = [{"role": "user", "content": "Hello"}]


def load(name="llama", **options):
    return specloom.load(Path(name), device="cpu", memory="64MiB", **options)


def answer(model):
    return model.generate(PROMPT, 5, ignore_eos=True).token_ids


def in_child(action):
    """What it returns in a child, which then exits."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        os.write(writer, json.dumps(action()).encode())
        os._exit(0)
    os.close(writer)
    assert os.waitpid(child, 0)[1] == 0
    with open(reader) as pipe:
        return json.load(pipe)


def compute_on_threads():
    return torch.ones(2**20).add(1).sum().item()


@contextmanager
def stopped_in(owner, name, action):
    """Another thread does `action`, and waits in a call of `owner.name` for as long as this lasts."""
    original = getattr(owner, name)
    arrived = threading.Event()
    released = threading.Event()
    results = []

    def waiting(*arguments, **options):
        if not arrived.is_set():
            arrived.set()
            released.wait(PATIENCE)
        return original(*arguments, **options)

    with patch.object(owner, name, waiting):
        thread = threading.Thread(target=lambda: results.append(action()))
        thread.start()
        assert arrived.wait(PATIENCE)
        try:
            yield results
        finally:
            released.set()
            thread.join()


def first_load_in_the_child():
    compute_on_threads()
    assert "specloom.engine" not in sys.modules
    assert in_child(lambda: answer(load())) == answer(load())


def inherited_and_fresh_models():
    for backend in ("reference", "auto"):
        model = load(backend=backend)
        expected = answer(model)
        assert in_child(lambda model=model: [answer(model), answer(load()), model.close()]) == [expected] * 2 + [None]
        assert in_child(lambda model=model: in_child(lambda: answer(model))) == expected == answer(model)
    compute_on_threads()
    assert in_child(compute_on_threads) == 2**21


def runtime_that_cannot_end_its_pool():
    model = load()
    expected = answer(model)
    compute_on_threads()
    with patch("ctypes.CDLL", lambda _: None):
        assert in_child(lambda: [answer(model), compute_on_threads(), torch.get_num_threads()]) == [expected, 2**21, 1]


def _pooled(text):
    return _shared.generate(text, 5).text


def pool():
    global _shared
    _shared = load()
    texts = ["one", "two", "three"]
    expected = list(map(_pooled, texts))
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert workers.map_async(_pooled, texts).get(PATIENCE) == expected


def open_stream():
    model = load()
    expected = answer(model)
    stream = model.stream(PROMPT, 5, ignore_eos=True)
    next(stream)

    def rest():
        return [token for piece in stream for token in piece.token_ids]

    assert in_child(rest) == rest() == expected[1:]


def request_of_another_thread():
    from specloom.engine.model import engine_of

    model = load()
    streams = []
    thread = threading.Thread(target=lambda: streams.append(stream := model.stream([1], 150)) or next(stream))
    thread.start()
    thread.join()
    assert in_child(lambda: [answer(model), engine_of(model).stepper.scheduler.idle]) == [answer(model), True]


def another_thread_at_work():
    from specloom.engine.chat import request
    from specloom.engine.execute.runner import Runner
    from specloom.engine.schedule.scheduler import Scheduler
    from specloom.engine.step_thread import StepThread

    def chat(model):
        return model.generate(CHAT, 5, json_schema={"type": "boolean"}).text

    expected = chat(load())
    places = [(Runner, "run"), (Scheduler, "advance"), (StepThread, "_announce"), (request, "Spellings")]
    for owner, name in [*places, (sys.modules["llguidance.hf"], "from_tokenizer")]:
        model = load()
        with stopped_in(owner, name, lambda model=model: chat(model)) as results:
            assert in_child(lambda model=model: chat(model)) == expected
        assert results == [expected]


def stream_in_a_step_of_another_thread():
    from specloom.engine.execute.runner import Runner

    def refused():
        with pytest.raises(specloom.SpecloomError, match="forked during a step"):
            list(stream)
        return answer(model)

    model = load()
    stream = model.stream([1, 2], 150, ignore_eos=True)
    next(stream)
    impatient = patch("specloom.engine.step_thread.PATIENCE", 0.1)
    with impatient, stopped_in(Runner, "run", lambda: answer(model)) as results:
        found = in_child(refused)
    assert results == [found] and len(list(stream)) == 149


def another_thread_importing():
    Path("slow_module.py").write_text("import os\nos.getcwd()\nfinished = True\n")
    sys.path.append(os.getcwd())
    with stopped_in(os, "getcwd", lambda: __import__("slow_module")):
        assert in_child(lambda: __import__("slow_module").finished)


def streamed_experts():
    from specloom.engine.expert_streaming.files import StoredExperts

    expected = answer(load("experts"))
    model = load("experts", expert_cache=1)
    assert in_child(lambda: answer(model)) == expected
    with stopped_in(StoredExperts, "read", lambda: answer(model)) as results:
        assert in_child(lambda: answer(model)) == expected
    assert results == [expected]


def ranks():
    """The child closes the model and leaves through the interpreter's own shutdown."""
    from specloom.engine.parallel.link import Link

    def refusal(use):
        with pytest.raises(specloom.SpecloomError) as caught:
            use(model)
        return str(caught.value)

    model = load("experts", tensor_parallel=2)
    with stopped_in(Link, "tell", lambda: answer(model)) as results:
        busy = in_child(lambda: refusal(answer))
    assert "is a fork" in busy
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        assert "is a fork" in refusal(answer)
        assert "is a fork" in refusal(specloom.load)
        model.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert results == [answer(model)] == [answer(load("experts"))]


if __name__ == "__main__":
    torch.set_num_threads(2)
    for scene in sys.argv[1:]:
        globals()[scene]()
        print(scene, flush=True)
