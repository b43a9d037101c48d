"""Python calls on the threads that compute."""

import signal
import threading
from functools import partial

import pytest

from specloom.weights import thread_pool as team


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    if team._parallel() is None:
        pytest.skip("torch has loaded no OpenMP runtime")
    monkeypatch.setattr(team, "thread_count", lambda: 2)


def test_calls_run_at_the_same_time_and_once_each():
    meeting, done = threading.Barrier(2, timeout=30), []
    team.run_together([meeting.wait, meeting.wait, *(partial(done.append, number) for number in range(9))])
    assert sorted(done) == list(range(9))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_is_raised_once_the_other_calls_have_ended(error):
    meeting, failed, done = threading.Barrier(2, timeout=30), threading.Event(), []

    def call():
        meeting.wait()
        if threading.current_thread() is not threading.main_thread():
            return done.append(failed.wait(30))
        failed.set()
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise OSError

    with pytest.raises(error):
        team.run_together([call, call])
    assert done == [True]
