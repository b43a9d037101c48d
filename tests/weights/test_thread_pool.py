"""Reading weights on the native kernels' thread pool."""

import signal
import threading
from functools import partial

import psutil
import pytest
import torch

from specloom.weights import thread_pool
from specloom.weights.thread_pool import run_together
from support.kernels import native, thread_count


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setattr(thread_pool, "thread_count", lambda: 2)


@native
def test_calls_run_at_the_same_time_and_once_each():
    barrier = threading.Barrier(2, timeout=30)
    done = []
    run_together([barrier.wait, barrier.wait, *(partial(done.append, number) for number in range(9))])
    assert sorted(done) == list(range(9))


@native
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_is_raised_once_the_other_calls_have_ended(error):
    barrier = threading.Barrier(2, timeout=30)
    failed = threading.Event()
    done = []

    def call():
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            return done.append(failed.wait(30))
        failed.set()
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise OSError

    with pytest.raises(error):
        run_together([call, call])
    assert done == [True]


@native
def test_reading_uses_the_threads_that_torch_has_started():
    if b"GOMP_parallel" not in thread_pool.library._path("portable").read_bytes():
        pytest.skip("the kernels were built without OpenMP")
    barrier = threading.Barrier(2, timeout=30)
    seen = set()

    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def call():
        barrier.wait()
        torch.ones(2**20).clone()  # large enough that torch would divide it
        seen.update(thread_ids())

    with thread_count(2):
        torch.ones(2**20).clone()
        before = thread_ids()
        run_together([call, call])
    assert seen and seen <= before


def test_without_the_native_kernels_the_caller_makes_every_call(monkeypatch):
    monkeypatch.setattr(thread_pool, "_kernels_are_built", lambda: False)
    callers = []
    run_together([lambda: callers.append(threading.current_thread())] * 3)
    assert callers == [threading.current_thread()] * 3
